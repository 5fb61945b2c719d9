"""From a file or an array to what the model sees: read, clean, stand upright, sample."""

from .sampling import load_cloud as load_cloud
