"""Takes the method through a GPU that is not there: `python -m tests.fake_cuda CAPABILITY FOLDER`.

A fake tensor has a device, a shape and a type, so mixing those fails as it would on a real GPU. It has no values: any
that are read back are made up, and there is no backward pass. This patches torch, so it gets a process of its own.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import refine3d
from refine3d.harness import devices
from tests.stand_in_model import cheap_towers, sphere
from tests.test_folders import make

CUDA = torch.device("cuda:0")


class PretendGpu(torch.overrides.TorchFunctionMode):
    """What is on the GPU or goes there is fake. What stays on the CPU is real."""

    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __init__(self):
        super().__init__()
        self.products = set()  # the types in which linear layers computed

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(
            isinstance(each, FakeTensor) or each is CUDA or _is_cuda(each) for each in tree_leaves((args, kwargs))
        ):
            return func(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__float__):
            shape, dtype = args[0].shape, args[0].dtype
            return func(torch.rand(shape).to(dtype) if dtype != torch.bool else torch.ones(shape, dtype=dtype))
        if func is Tensor.equal:
            assert args[0].device == args[1].device
            return True
        if func is Tensor.backward:
            assert args[0].requires_grad and args[0].dtype == torch.float32
            return None
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], tree_map_only(Tensor, _as_places, args[1]), *args[2:])
        with self.fake:
            result = (
                torch.arange(len(args[0]), device=CUDA)[:, None] if func is Tensor.nonzero else func(*args, **kwargs)
            )
        if func is torch.nn.functional.linear:
            self.products.add(result.dtype)
        return result


def _as_places(index):
    """A real mask, whose values the fake mode would not look at."""
    return index.nonzero()[:, 0] if index.dtype == torch.bool and index.is_cpu and index.ndim == 1 else index


def _is_cuda(value):
    return isinstance(value, torch.device) and value.type == "cuda"


def main(capability, out):
    cuda = {
        "is_bf16_supported": True,
        "get_device_capability": (capability, 0),
        "get_device_name": "pretend",
        "get_device_properties": SimpleNamespace(total_memory=2**34),
        "mem_get_info": (2**34, 2**34),
        "_lazy_init": None,
    }
    for name, value in cuda.items():
        mock.patch.object(torch.cuda, name, return_value=value).start()
    mock.patch.object(devices, "pick", return_value=CUDA).start()
    for module in "harness.replay", "kernels.pointnet", "kernels.transformer":
        mock.patch(f"refine3d.{module}.use_triton", return_value=False).start()
    mock.patch("refine3d.harness.api.time_call", return_value=0.0).start()
    mock.patch.object(FakeTensor, "tolist", Tensor.tolist).start()  # its own goes past the mode, straight to the values
    mock.patch("torch.save").start()
    mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False).start()
    mock.patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", -1).start()

    quick = {"data": "demo", "shots": 1, "views": 2, "epochs": 1, "test_views": 2, "split": "val", "up": "z"}
    with cheap_towers(), PretendGpu() as gpu:
        for kind in refine3d.Config, refine3d.Plus:  # no render is shipped for z up, so the first draws its own
            folder = refine3d.train(kind(**quick, out_root=out))["folder"]
            refine3d.load(folder).predict(list(sphere(2, 100)))
        make(out / "shapes", *(f"{part}/{name}/{k}.npy" for part in ("train", "val") for name in "ab" for k in "0123"))
        own = quick | {"data": out / "shapes", "backbone": "tiny", "shots": 4, "up": "any", "use_size": True}
        mine = refine3d.load(refine3d.train(refine3d.Plus(**own, out_root=out))["folder"])
        mine.predict(sphere(2, 100))
        mine.embed(sphere(2, 100))
    print(*gpu.products)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
