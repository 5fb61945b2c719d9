"""One run's folder: its identity, resuming, scores and picture; and what is done with a finished run."""

from .folder import Results, read_results

__all__ = ["Results", "read_results"]
