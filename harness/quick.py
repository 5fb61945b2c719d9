"""An encoder as the harness runs it: in mixed precision, a chunk at a time, and on a GPU as a CUDA graph."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from refine3d import Encoder, Features

from ..kernels import onednn
from . import devices
from .replay import replayed

WIDEST = 2**18  # values in one cloud's largest activation, for an encoder that does not say


class Quick(Encoder):
    """It gives what `inner` gives, and the same gradients. `precision` is one of `devices.DTYPES`."""

    def __init__(self, inner: Encoder, precision: str) -> None:
        super().__init__()
        self.inner, self.precision = inner, precision
        self.training = False

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.inner.blocks

    @property
    def device(self) -> torch.device:
        return next(self.inner.parameters()).device

    def forward(self, clouds: Tensor) -> Tensor:
        if self.training:  # BatchNorm is being estimated, and must see the whole batch
            return self.inner(clouds)
        return replayed(self, lambda given: self._map(lambda some: (self.inner(*some),), (given,))[0], clouds)

    def below(self, clouds: Tensor, frozen: int) -> Features:
        return self._map(lambda some: self.inner.below(some[0], frozen), (clouds,))

    def above(self, features: Features, frozen: int) -> Tensor:
        return self._map(lambda some: (self.inner.above(some, frozen),), features)[0]

    def keep(self, batches: Iterable[Features], count: int) -> Features:
        wholes: Features = ()
        filled = 0
        for batch in batches:
            wholes = wholes or tuple(devices.allocate((count, *part.shape[1:]), self.device) for part in batch)
            for whole, part in zip(wholes, batch, strict=True):
                whole[filled : filled + len(part)] = part
            filled += len(batch[0])
        return wholes

    def _map(self, function: Callable[[Features], Features], inputs: Features) -> Features:
        """Activations are kept for the backward pass as far as memory allows. Other chunks are computed again then."""
        device, depth = self.device, self._depth_of_gradients() if torch.is_grad_enabled() else 0
        size = max(1, devices.chunk_values(device) // (getattr(self.inner, "widest", WIDEST) * max(1, depth)))
        room = devices.room_for_activations(device) if depth else 0

        def mixed(*some: Tensor) -> Features:
            # Gradients underflow in fp16, so there only frozen layers use it.
            enabled = self.precision == "bf16" or (self.precision == "fp16" and not depth)
            dtype = devices.DTYPES[self.precision] if enabled else None
            with torch.autocast(device.type, dtype, enabled), onednn.quicker(device):
                return function(tuple(tensor.to(device) for tensor in some))

        def counted(activation: Tensor) -> Tensor:
            nonlocal room
            room -= activation.numel() * activation.element_size()
            return activation.detach()

        def run(*some: Tensor) -> Features:
            if not depth:
                return mixed(*some)
            if room < 0:
                return checkpoint(mixed, *some, use_reentrant=False)
            with torch.autograd.graph.saved_tensors_hooks(counted, lambda activation: activation):
                return mixed(*some)

        outputs = [run(*some) for some in zip(*(tensor.split(size) for tensor in inputs), strict=True)]
        return tuple(map(torch.cat, zip(*outputs, strict=True))) if outputs[1:] else outputs[0]

    def _depth_of_gradients(self) -> int:
        """How many blocks the backward pass goes through. Layers before the blocks count for as much again."""
        tuned = [sum(parameter.requires_grad for parameter in block.parameters()) for block in self.blocks]
        if sum(parameter.requires_grad for parameter in self.parameters()) > sum(tuned):
            return 2 * len(tuned)
        return next((len(tuned) - first for first, count in enumerate(tuned) if count), 0)
