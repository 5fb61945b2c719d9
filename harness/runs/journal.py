"""The training loop's losses, and after each epoch all that a killed run needs to carry on."""

import io
import math
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from refine3d import Steps

from ..errors import UserError
from ..storage import atomic
from ..terminal import progress, say


def read_progress(path: Path) -> dict[str, Any] | None:
    """None if it is absent or damaged. torch.load alone would not notice a changed byte."""
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() else torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # damage shows in the zip reader or the unpickler, in many ways
        return None


class Journal:
    """Without a path it only keeps the losses. `about` says whose progress the file holds."""

    def __init__(self, path: Path | None = None, about: dict[str, Any] | None = None) -> None:
        self.path, self.about = path, about or {}
        self.losses: list[list[dict[str, float]]] = []  # of each epoch's steps, term by term
        self.started = time.perf_counter()

    def epochs(self, count: int, optimizer: torch.optim.Optimizer, steps: Steps) -> Iterator[int]:
        """`range(count)`, less the epochs that a killed run had done, whose weights and losses are put back."""
        tuned = [parameter.detach() for group in optimizer.param_groups for parameter in group["params"]]
        if saved := self.path and read_progress(self.path):
            self.losses, self.started = saved["losses"], self.started - saved["seconds"]
            steps += [{name: torch.tensor(each) for name, each in step.items()} for e in self.losses for step in e]
            optimizer.load_state_dict(saved["optimizer"])
            for parameter, value in zip(tuned, saved["tuned"], strict=True):
                parameter.copy_(value)
            say(f"Resuming after epoch {len(self.losses)}.")
        done = len(self.losses)
        for epoch in progress(range(done, count), "training", unit="epoch", initial=done, total=count):
            first = len(steps)
            yield epoch
            # The losses are read only now, so that a GPU is never kept waiting.
            self.losses.append([{name: float(term) for name, term in step.items()} for step in steps[first:]])
            total = sum(sum(step.values()) for step in self.losses[-1])
            if not (math.isfinite(total) and torch.stack([each.isfinite().all() for each in tuned]).all()):
                raise UserError(f"The loss stopped being finite in epoch {epoch + 1}. Lower --lr or --momentum.")
            if self.path:
                state = {"tuned": tuned, "optimizer": optimizer.state_dict(), "losses": self.losses}
                torch.save(self.about | state | {"seconds": time.perf_counter() - self.started}, file := io.BytesIO())
                with atomic(self.path) as scratch:
                    scratch.write_bytes(file.getbuffer())

    def results(self) -> dict[str, Any]:
        """The loss of each step, and each of its terms by epoch."""
        terms: dict[str, list[float]] = {name: [] for epoch in self.losses for step in epoch for name in step}
        for name, means in terms.items():
            means += [sum(step.get(name, 0) for step in epoch) / len(epoch) for epoch in self.losses if epoch]
        return {"losses": [sum(step.values()) for epoch in self.losses for step in epoch], "loss_terms": terms}
