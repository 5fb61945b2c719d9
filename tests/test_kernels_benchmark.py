"""The kernels' benchmark and its timer."""

import time
import tracemalloc

import pytest
import torch

from refine3d.kernels import benchmark
from refine3d.kernels.knn import group, nearest
from refine3d.kernels.timing import compare

CPU = torch.device("cpu")


def test_contenders_take_turns_and_the_warm_up_is_not_timed():
    calls = []

    def slow_at_first():
        time.sleep(0.01 if calls else 0.3)
        calls.append("a")

    results = compare({"a": slow_at_first, "b": lambda: calls.append("b")}, CPU, seconds=0)
    assert calls == ["a", "b", "a", "b"]
    assert 0.01 <= results["a"] < 0.15


def test_a_cloud_can_be_its_own_centres_in_little_memory():
    cloud = torch.randn(1, 10_000, 3)
    tracemalloc.start()  # It sees NumPy's arrays.
    nearest(cloud, cloud, 16)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1e6 < peak < 20e6


def test_the_benchmark_compares_like_with_like():
    clouds = torch.randn(2, 200, 3, generator=torch.Generator().manual_seed(0))
    contenders = benchmark.grouping(clouds, benchmark.Shape(2, 200, 16, 8))
    [(patches, _)] = contenders["baseline"]()
    assert torch.equal(contenders["ours"]().sort(2).values, patches.sort(2).values)


def test_the_cpu_peer_does_the_same_work():
    pytest.importorskip("fpsample")
    clouds = torch.randn(2, 200, 3, generator=torch.Generator().manual_seed(0))
    patches = benchmark.grouping(clouds, benchmark.Shape(2, 200, 16, 8))["fpsample"]()
    assert patches.shape == (2, 16, 8, 3)
    for cloud, theirs in zip(clouds, patches, strict=True):  # It starts at another point, so its centres differ.
        every_patch = group(cloud[None], cloud[None], 8)[0]
        assert all((every_patch == patch).all((1, 2)).any() for patch in theirs)


def test_the_benchmark_prints_a_row_for_each_size(capsys):
    benchmark.main(["--seconds", "0", "--device", "cpu", "--sizes", "1x64x4x8", "3x50x5"])
    out = capsys.readouterr().out
    header, _, *rows = [
        line.strip("| ").split(" | ") for line in out.split("Augmentation")[0].splitlines() if "|" in line
    ]
    assert torch.__version__ in out
    assert [row[:4] for row in rows] == [["1", "64", "4", "8"], ["3", "50", "5", "32"]]
    assert all(float(row[header.index("speed-up over baseline")].removesuffix("x")) > 0 for row in rows)


@pytest.mark.parametrize("size", ["1024", "5xmany", "0x1024", "5x16"])
def test_the_benchmark_refuses_a_bad_size(size, capsys):
    with pytest.raises(SystemExit):
        benchmark.main(["--sizes", size])
    assert repr(size) in capsys.readouterr().err
