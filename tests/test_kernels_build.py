"""What can be known of the kernels' life on a GPU without one: how they compile, and when they are chosen."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import refine3d
from refine3d.kernels import backend, pointnet, transformer
from refine3d.kernels.augment import augment
from refine3d.kernels.fps import MOST_TILES, TILE, farthest_points
from refine3d.kernels.knn import group, nearest
from tests.kernel_backends import HAS_TRITON, forcing_triton
from tests.kernel_oracle import pointnet_layers

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@pytest.fixture(params=[80, 86, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, capsys, tmp_path):
    """Collects (PTX, assembler's log) for each launch, compiled from the very arguments that the launcher passes."""
    import triton
    from triton.backends.compiler import GPUTarget

    gpu = SimpleNamespace(
        get_current_device=lambda: tmp_path,  # Triton caches by device, so no real one may share the name.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    results = []

    def launcher(kernel, grid):
        def launch(*args, **options):
            assert "enable_fp_fusion" in options, "Triton's default depends on its version"
            binary = kernel.run(*args, grid=grid, warmup=True, **options)
            results.append((binary.asm["ptx"], capsys.readouterr().out))

        return launch

    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(request.param, 10))
    with forcing_triton(True):
        yield results


def spills(log):
    return set(re.findall(r"(\d+) bytes spill", log))


@needs_triton
@pytest.mark.parametrize(
    ("channels", "hidden", "dtype"), [(3, 32, torch.float16), (3, 128, torch.bfloat16), (6, 128, torch.bfloat16)]
)
def test_pointnet_compiles_for_tensor_cores_without_spills(compiled, channels, hidden, dtype):
    """ULIP's is 128 wide."""
    with torch.autocast("cpu", dtype):
        pointnet.frozen(torch.zeros(5, 32, channels), *pointnet_layers(channels, hidden))
    assert [(spills(log), "mma" in ptx) for ptx, log in compiled] == [({"0"}, True)] * 2


@needs_triton
def test_a_fused_block_compiles_without_spills_and_attends_on_tensor_cores(compiled):
    """Its two layer norms and its attention, forwards and then backwards."""
    x = torch.zeros(1, 65, 384)
    with torch.autocast("cpu"):
        out = transformer.fused([refine3d.Block(384)], x, x)
    out.sum().backward()
    assert ["mma" in ptx for ptx, _ in compiled] == [False, True, False, False, True, True, False]
    assert spills("".join(log for _, log in compiled)) == {"0"}


@needs_triton
def test_fps_compiles_without_spills_or_fused_arithmetic(compiled):
    sizes = [1, 1024, 2048, 4096, 8192, 10_000, MOST_TILES * TILE]
    for points in [*sizes, MOST_TILES * TILE + 1]:  # The last is left to PyTorch.
        farthest_points(torch.zeros(1, points, 3), 512)
    assert [(spills(log), "fma." in ptx) for ptx, log in compiled] == [({"0"}, False)] * len(sizes)


@needs_triton
def test_knn_compiles_without_spills_fused_arithmetic_or_shared_memory(compiled):
    """Shared memory would mean that the tile's columns no longer lie one to a lane."""
    clouds, centers = torch.zeros(1, 1024, 6), torch.zeros(1, 1, 3)
    nearest(clouds, centers, 1), group(clouds[..., :3], centers, 32), group(clouds, centers, 24)
    assert [(spills(log), "fma." in ptx, "st.shared" in ptx) for ptx, log in compiled] == [({"0"}, False, False)] * 3


@needs_triton
def test_augment_compiles_once_for_all_seeds_and_sizes_without_spills(compiled):
    for points, seed in [(1024, 1), (1, 0), (777, 2**31), (10_000, -1)]:
        augment(torch.zeros(1, points, 6), torch.tensor([0]), seed)
    assert [spills(log) for _, log in compiled] == [{"0"}, set(), set(), set()]


@needs_triton
def test_the_probe_compiles(compiled):
    with mock.patch("torch.empty", return_value=torch.zeros(1, dtype=torch.int32)):
        assert backend.use_triton.__wrapped__(torch.device("cuda"))
    assert "st.global" in compiled[0][0]


def choice(capability=(8, 0), hip=None, error=None):
    """What `use_triton` says of a make-believe GPU."""
    probe = mock.MagicMock()
    probe.__getitem__.return_value.side_effect = error
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("torch.version.hip", hip),
        mock.patch("torch.empty", return_value=torch.zeros(1)),
        mock.patch.object(backend, "probe_kernel", probe),
    ):
        return backend.use_triton.__wrapped__(torch.device("cuda"))


@needs_triton
def test_triton_is_chosen_only_where_it_can_run():
    assert choice() and choice(capability=(12, 0))
    assert not choice(capability=(7, 5)) and not choice(capability=(9, 4), hip="7.0")
    assert not backend.use_triton(torch.device("cpu")) and not backend.use_triton(torch.device("mps"))
    with pytest.warns(UserWarning, match="PyTorch code runs instead: Failed to find C compiler"):
        assert not choice(error=RuntimeError("Failed to find C compiler"))


USE_THE_KERNELS = """
import torch
from refine3d.kernels.augment import augment
from refine3d.kernels.fps import farthest_points
from refine3d.kernels.knn import group
line = augment(torch.arange(40.0)[None, :, None].expand(1, 40, 3), torch.tensor([0]), 0, scale=0)
assert farthest_points(line, 2).tolist() == [[0, 39]]
assert group(line, line[:, :1], 3)[0, 0, :, 1].round().tolist() == [0, 1, 2]
"""


def python(code):
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, check=True)


def test_everything_works_without_triton():
    python(f"import sys; sys.modules['triton'] = None{USE_THE_KERNELS}")


@needs_triton
def test_work_on_the_cpu_never_wakes_a_gpu_driver():
    python(
        f"{USE_THE_KERNELS}import triton; assert not (triton.runtime.driver._default or torch.cuda.is_initialized())"
    )
