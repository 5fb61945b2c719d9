"""From a name or a checkpoint to weights, and the frozen towers."""

from .weights import NAMES, Backbone, open_backbone, save_backbone

__all__ = ["NAMES", "Backbone", "open_backbone", "save_backbone"]
