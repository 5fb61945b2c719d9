"""The training loop's losses, and after each epoch all that a killed run needs to carry on."""

import io
import math
import statistics
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backbones import Backbone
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


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Journal:
    """Without a path it only keeps the losses. `about` says whose progress the file holds."""

    def __init__(self, path: Path | None = None, about: dict[str, Any] | None = None) -> None:
        self.path, self.about = path, about or {}
        self.losses: list[float] = []
        self.seconds, self._started = 0.0, time.perf_counter()
        self._bar: Any = None

    @contextmanager
    def training(self, backbone: Backbone) -> Iterator[None]:
        backbone.towers.unload()
        self._started = time.perf_counter()
        with backbone.engine.training(), progress(None, "training", unit="epoch") as self._bar:
            yield
        self.seconds = time.perf_counter() - self._started

    def resume(self, optimizer: torch.optim.Optimizer, epochs: int) -> int:
        """Put back the weights and the optimizer's state of a killed run. Returns how many epochs it had done."""
        saved = read_progress(self.path) if self.path else None
        if saved:
            self.losses, self._started = saved["losses"], self._started - saved["seconds"]
            optimizer.load_state_dict(saved["optimizer"])
            for parameter, value in zip(_parameters(optimizer), saved["tuned"], strict=True):
                parameter.data.copy_(value)
            say(f"Resuming after epoch {saved['epochs']}.")
        elif self.path and self.path.exists():
            say(f"{self.path} is damaged, so training starts again.")
        done = saved["epochs"] if saved else 0
        if self._bar is not None:
            self._bar.total, self._bar.n = epochs, done
        return done

    def save(self, optimizer: torch.optim.Optimizer, epochs: int, steps: Sequence[Tensor]) -> None:
        """The steps' losses are read only now, so that a GPU is never kept waiting."""
        tuned, losses = [parameter.detach() for parameter in _parameters(optimizer)], torch.stack([*steps]).tolist()
        if not (all(map(math.isfinite, losses)) and torch.stack([p.isfinite().all() for p in tuned]).all()):
            raise UserError(f"The loss stopped being finite in epoch {epochs}. Lower --lr or --momentum.")
        self.losses += losses
        if self._bar is not None:
            self._bar.set_postfix(loss=statistics.mean(losses), refresh=False)
            self._bar.update()
        if self.path:
            state = {"tuned": tuned, "optimizer": optimizer.state_dict(), "epochs": epochs, "losses": self.losses}
            torch.save(self.about | state | {"seconds": time.perf_counter() - self._started}, content := io.BytesIO())
            with atomic(self.path) as scratch:
                scratch.write_bytes(content.getbuffer())
