"""One run's folder: its identity, resuming, scores and picture; and what is done with a finished run."""

from .folder import FromRun, Results, Saved, open_source, read_results
from .journal import Journal
from .run import Run

__all__ = ["FromRun", "Journal", "Results", "Run", "Saved", "open_source", "read_results"]
