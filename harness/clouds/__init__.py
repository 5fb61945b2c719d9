"""From a file or an array to what the model sees: read, clean, stand upright, sample."""

from .loading import Cloud, load_cloud, prepare, prepare_all, signatures_of
from .orientation import Handling

__all__ = ["Cloud", "Handling", "load_cloud", "prepare", "prepare_all", "signatures_of"]
