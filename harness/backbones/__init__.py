"""From a name or a checkpoint to weights, and the frozen towers."""

from .weights import ENCODERS, NAMES, Backbone, open_backbone, save_backbone

__all__ = ["ENCODERS", "NAMES", "Backbone", "open_backbone", "save_backbone"]
