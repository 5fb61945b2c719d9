"""The kernels as PyTorch operators: compiled, exported, on devices that are not here, and copied out."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from refine3d.kernels.augment import augment, augment_operator
from refine3d.kernels.fps import farthest_points, fps_operator
from refine3d.kernels.knn import group, group_operator, nearest, nearest_operator
from tests.kernel_oracle import make_clouds

ROOT = Path(__file__).parent.parent


class AllFour(torch.nn.Module):
    def forward(self, clouds, streams, seed=2**64 - 3):
        views = augment(clouds, streams, seed)
        picks = farthest_points(views, 8)
        centers = torch.gather(views, 1, picks.unsqueeze(2).expand(-1, -1, 3))
        return views, picks, nearest(views, centers, 4), group(clouds, centers, 4)


def inputs(batch, points):
    return torch.from_numpy(make_clouds("random", batch, points, 4, seed=batch)), torch.arange(batch)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pytorch_accepts_the_operators(dtype):
    clouds, streams = inputs(2, 40)
    clouds = clouds.to(dtype).mT.contiguous().mT
    torch.library.opcheck(fps_operator, (clouds, 5))
    torch.library.opcheck(nearest_operator, (clouds, clouds[:, :6, :3], 5))
    torch.library.opcheck(group_operator, (clouds, clouds[:, :6, :3], 5))
    torch.library.opcheck(augment_operator, (clouds, streams, -(2**63), 0.2, 0.01))


def test_they_compile_to_one_graph_that_serves_new_sizes_and_seeds():
    compiled = torch.compile(AllFour(), fullgraph=True, backend="aot_eager")
    for step, seed in enumerate([*range(10), -7, 2**63 - 1, 2**63, 2**64 - 1, 2**64]):
        arguments = *inputs(2 + step, 40 + step), seed
        assert_same(compiled(*arguments), AllFour()(*arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_serves_other_sizes(strict, tmp_path):
    batch, points = torch.export.Dim("batch"), torch.export.Dim("points", min=4)
    shapes = ({0: batch, 1: points}, {0: batch})
    torch.export.save(
        torch.export.export(AllFour(), inputs(2, 40), dynamic_shapes=shapes, strict=strict), tmp_path / "program.pt2"
    )
    assert_same(torch.export.load(tmp_path / "program.pt2").module()(*inputs(3, 70)), AllFour()(*inputs(3, 70)))


def test_fake_cuda_tensors_get_shapes_and_errors():
    with FakeTensorMode():
        clouds = torch.empty(2, 40, 4, dtype=torch.float16, device="cuda")
        results = AllFour()(clouds, torch.arange(2))
        with pytest.raises(ValueError, match="groups of 41 from a cloud of 40"):
            group(clouds, torch.empty(2, 8, 3, device="cuda"), 41)
    expected = [(real.shape, real.dtype, "cuda") for real in AllFour()(*inputs(2, 40))]
    assert [(fake.shape, fake.dtype, fake.device.type) for fake in results] == expected


def test_results_carry_no_gradient():
    clouds, streams = inputs(2, 40)
    clouds.requires_grad_()
    assert not augment(clouds, streams, 0).requires_grad
    assert not group(clouds, clouds[:, :3, :3], 4).requires_grad


def python(code, folder):
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", code], cwd=folder, check=True)


def test_a_device_that_truncates_int64_gets_the_right_results():
    """A make-believe device cannot be unregistered, so it gets a process of its own."""
    python("from tests.test_kernels_operators import on_a_narrow_device; on_a_narrow_device()", ROOT)


def on_a_narrow_device():
    from torch.utils._pytree import tree_map_only
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend("apple")

    class Narrow(torch.Tensor):
        """Lives on a device whose operations see only the low half of an int64, as `topk` does on Apple GPUs."""

        def __new__(cls, values):
            tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="apple:0")
            tensor.values = values
            return tensor

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func.namespace != "aten":
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1), *args)
            if kwargs and kwargs.get("device") == torch.device("cpu"):
                return args[0].values
            if func is torch.ops.aten.copy_.default:
                args[0].values.copy_(args[1])
                return args[0]
            result = func(*tree_map_only(Narrow, truncate, args), **(kwargs or {}))
            return tree_map_only(torch.Tensor, Narrow, result)

    def truncate(tensor):
        return tensor.values.int().long() if tensor.dtype == torch.int64 else tensor.values

    library = torch.library.Library("aten", "IMPL")
    library.impl("empty_strided", lambda size, _, dtype, **__: Narrow(torch.empty(size, dtype=dtype)), "PrivateUse1")
    assert Narrow(torch.tensor([2 << 32, 1 << 32 | 1])).topk(1, largest=False).values.cpu().tolist() == [0]
    results = AllFour()(*map(Narrow, inputs(2, 40)))
    assert {result.device.type for result in results} == {"apple"}
    assert_same([result.cpu() for result in results], AllFour()(*inputs(2, 40)))


USE_TWO_COPIES = """
import importlib, sys, torch
sys.modules["refine3d"] = sys.modules["tests"] = None
line = torch.arange(40.0)[None, :, None].expand(1, 40, 3)
for name in ("mine", "3d-kernels", "mine"):
    fps = importlib.import_module(f"{name}.fps")
    assert fps.farthest_points(line, 2).tolist() == [[0, 39]]
    del sys.modules[f"{name}.fps"], sys.modules[f"{name}.operators"]
assert torch.ops.mine.farthest_points(line, 2).tolist() == [[0, 39]]

from mine.augment import augment
from mine.knn import group
assert group(augment(line, torch.tensor([0]), 0, scale=0), line[:, :1], 3)[0, 0, :, 1].round().tolist() == [0, 1, 2]
assert not {"torch._dynamo", "scipy"} & set(sys.modules), "these are slow to import"

from mine.benchmark import main
main(["--quick", "--device", "cpu"])
"""


def test_the_folder_works_alone_under_any_name_and_imported_again(tmp_path):
    for name in ("mine", "3d-kernels"):
        shutil.copytree(ROOT / "kernels", tmp_path / name)
    python(USE_TWO_COPIES, tmp_path)
