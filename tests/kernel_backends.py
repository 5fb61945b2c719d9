"""Every way this machine has of running the kernels' public functions, behind one call.

Triton reads TRITON_INTERPRET when it is imported, and cannot compile afterwards. So the interpreter gets a process of
its own, and this module must not import the kernels until it is called.
"""

import functools
import importlib
import importlib.util
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None


@contextmanager
def forcing_triton(wanted):
    with ExitStack() as stack:
        for name in ("augment", "fps", "knn", "pointnet", "transformer"):
            module = importlib.import_module(f"refine3d.kernels.{name}")
            stack.enter_context(mock.patch.object(module, "use_triton", return_value=wanted))
        yield


@functools.cache
def interpreter():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def interpret(call):
    os.environ["TRITON_INTERPRET"] = "1"
    function, args = pickle.loads(call)
    as_on_ampere = mock.patch("torch.cuda.get_device_capability", return_value=(8, 0))
    with forcing_triton(True), as_on_ampere, np.errstate(all="ignore"):
        return function(*args).numpy()


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"

    def afford(self, real, interpreted):
        """The interpreter takes a good part of a second for each centre, so it gets smaller sizes."""
        return interpreted if self.name == "interpreter" else real

    def __call__(self, function, *args):
        args = [torch.as_tensor(a, device=self.device) if isinstance(a, np.ndarray | torch.Tensor) else a for a in args]
        if self.name == "interpreter":
            return interpreter().submit(interpret, pickle.dumps((function, args))).result()
        with ExitStack() as stack:
            stack.enter_context(forcing_triton(self.name == "cuda-triton"))
            if self.name == "torch-as-on-a-gpu":
                stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", False))
            return function(*args).cpu().numpy()


BACKENDS = [Backend("torch"), Backend("torch-as-on-a-gpu")]
if HAS_TRITON:
    BACKENDS.append(Backend("interpreter"))
if torch.cuda.is_available():
    BACKENDS.append(Backend("cuda-torch", "cuda"))
    if HAS_TRITON and torch.cuda.get_device_capability() >= (8, 0):
        BACKENDS.append(Backend("cuda-triton", "cuda"))
