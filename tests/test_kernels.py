"""The kernels against an exact oracle: in PyTorch, in Triton's interpreter, and on a GPU when there is one."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from refine3d.kernels import pointnet
from refine3d.kernels.augment import augment
from refine3d.kernels.backend import use_triton
from refine3d.kernels.fps import farthest_points
from refine3d.kernels.knn import group, nearest
from tests import kernel_oracle as oracle
from tests.kernel_backends import BACKENDS, Backend
from tests.kernel_oracle import KINDS, make_clouds

needs_gpu = pytest.mark.skipif(
    Backend("cuda-triton", "cuda") not in BACKENDS, reason="needs a GPU that Triton supports"
)
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def run(request):
    return request.param


def assert_same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_fps_on_hard_clouds(run, kind):
    clouds, count = make_clouds(kind, run.afford(5, 1), 2500), run.afford(128, 32)
    assert_same(run(farthest_points, clouds, count), oracle.farthest_points(clouds, count))


@pytest.mark.parametrize("points", [1, 32, 33, 128, 129, 1024, 2047, 2048, 2049, 8192, 10_000, 12_288, 12_289, 50_000])
def test_fps_on_either_side_of_each_limit(run, points):
    clouds, count = make_clouds("snapped", 2, points), run.afford(512 if points <= 10_000 else 128, 5)
    clouds += 3  # Away from the origin, where padding would be the farthest point of all.
    clouds[1, -1] = 9
    assert_same(run(farthest_points, clouds, count), oracle.farthest_points(clouds, count))


@pytest.mark.parametrize("points", [100, 5000, 13_000])
def test_fps_breaks_ties_by_index_across_lanes_and_tiles(run, points):
    clouds = np.zeros((1, points, 3), np.float32)
    first, second = points // 3, points // 3 + 1
    clouds[0, first::64, 0], clouds[0, second::64, 0], clouds[0, -1, 0] = 1, -1, 1
    assert run(farthest_points, clouds, 5).tolist() == [[0, first, second, 0, 0]]


@pytest.mark.parametrize("kind", KINDS)
def test_nearest_on_hard_clouds(run, kind):
    clouds = make_clouds(kind, run.afford(5, 1), 1100)
    centers, size = clouds[:, : run.afford(64, 2)], 32
    assert_same(run(nearest, clouds, centers, size), oracle.nearest(clouds, centers, size))


@pytest.mark.parametrize("points", [32, 33, 127, 128, 1023, 1024, 1025, 10_000, 50_000])
def test_nearest_on_either_side_of_each_limit(run, points):
    clouds = make_clouds("snapped", run.afford(2, 1), points) + 3
    # The last point is a neighbour of the first centre. Padding would be a neighbour of the second.
    centers = np.concatenate([clouds[:, -1:], 0 * clouds[:, :1], clouds[:, : run.afford(30, 0)]], axis=1)
    size = run.afford(32, 32 if points <= 10_000 else 4)
    assert_same(run(nearest, clouds, centers, size), oracle.nearest(clouds, centers, size))


@pytest.mark.parametrize(("size", "channels"), [(1, 3), (16, 6), (24, 4), (32, 3), (33, 6), (70, 3)])
def test_group_centres_xyz_and_keeps_colour(run, size, channels):
    clouds, centers = make_clouds("random", 2, 70, channels), make_clouds("random", 2, run.afford(9, 2), seed=1)
    assert_same(run(group, clouds, centers, size), oracle.group(clouds, centers, size))


@pytest.mark.parametrize("rows", [1, 3, 14])
def test_chunks_change_nothing(monkeypatch, rows):
    for module in ("augment", "fps", "fps_cpu", "knn", "knn_cpu"):
        monkeypatch.setattr(f"refine3d.kernels.{module}.rows_per_chunk", lambda *_: rows)
    clouds, streams = make_clouds("snapped", 5, 603), np.array([4, 1, 4, 4, 0])
    for run in (Backend("torch"), Backend("torch-as-on-a-gpu")):
        assert_same(run(farthest_points, clouds, 90), oracle.farthest_points(clouds, 90))
        assert_same(run(nearest, clouds, clouds[:, :120], 8), oracle.nearest(clouds, clouds[:, :120], 8))
        assert_allclose(run(augment, clouds, streams, 3), oracle.augment(clouds, streams, 3), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("batch", "points", "count", "size"), [(1, 1024, 512, 32), (1, 5003, 300, 7), (2, 300, 400, 1), (9, 700, 100, 40)]
)
def test_the_shortcuts_of_a_cpu_change_nothing(kind, batch, points, count, size):
    """Sizes at which points are forgotten and buckets skipped. Half of the centres lie off the cloud."""
    run, clouds = Backend("torch"), make_clouds(kind, batch, points)
    picks = run(farthest_points, clouds, count)
    assert_same(picks, oracle.farthest_points(clouds, count))
    centers = np.take_along_axis(clouds, picks[..., None], axis=1)
    centers[:, ::2] *= 2
    assert_same(run(nearest, clouds, centers, size), oracle.nearest(clouds, centers, size))
    assert_same(run(group, clouds, centers, size), oracle.group(clouds, centers, size))


@pytest.mark.parametrize(
    ("points", "channels", "seed"), [(1, 3, 0), (511, 3, 1), (512, 6, 2**31 + 5), (513, 4, 2**40 + 3), (1100, 3, -7)]
)
def test_augment_matches_the_oracle(run, points, channels, seed):
    clouds, streams = make_clouds("random", 5, points, channels), np.array([0, 7, 2**32 - 1, 7, -3])
    views = run(augment, clouds, streams, seed, 0.3, 0.05)
    assert_allclose(views, oracle.augment(clouds, streams, seed, 0.3, 0.05), atol=2e-5)
    assert_same(views[..., 3:], clouds[..., 3:])


def test_the_oracles_philox_gives_the_published_answers():
    """Two of the known answers that ship with Random123."""
    assert oracle.philox((0, 0), (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert oracle.philox((2**32 - 1,) * 2, (2**32 - 1,) * 4) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def test_a_view_depends_on_its_seed_and_stream_alone(run):
    clouds, streams = make_clouds("random", 1, 600).repeat(3, axis=0), np.array([1, 2, 1])
    views = run(augment, clouds, streams, 5)
    assert_same(views[0], views[2])
    assert_same(run(augment, clouds[1:2, :77], streams[1:2], 5), views[1:2, :77])
    for other in (views[1], run(augment, clouds, streams, 6)[0], run(augment, clouds, streams, 5 + 2**32)[0]):
        assert (other != views[0]).all()


def test_views_have_the_promised_distribution():
    run = Backend("torch")
    x, y, z = run(augment, torch.tensor([[[1.0, 1, 0]]]).expand(4000, 1, 3), np.arange(4000), 0, 0.2, 0)[:, 0].T
    assert_allclose(np.hypot(x, z), y, atol=1e-6)
    shares = np.linspace(0, 1, 9)
    assert_allclose(np.quantile(y, shares), 0.8 + 0.4 * shares, atol=0.01)
    assert_allclose(np.quantile(np.arctan2(z, x), shares), np.pi * (2 * shares - 1), atol=0.15)

    noise = run(augment, torch.zeros(2, 20_000, 3), np.arange(2), 0).transpose(0, 2, 1).reshape(6, -1) / 0.01
    assert_allclose(np.cov(noise), np.eye(6), atol=0.04)
    assert_allclose(np.quantile(noise, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), [-2, -1, 0, 1, 2], atol=0.03)


def frozen_pointnet(patches, layers, dtype):
    with torch.autocast(patches.device.type, dtype, enabled=dtype is not None):
        return pointnet.frozen(patches, *(layer.to(patches.device) for layer in layers)).float()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.float16, 3e-3)], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("size", "channels", "hidden"), [(32, 3, 128), (32, 6, 32), (16, 3, 16), (24, 3, 32)])
def test_the_folded_pointnet_is_the_plain_one(run, size, channels, hidden, dtype, tolerance):
    """The kernel takes 16 bits, and the interpreter has no bf16. The last program of each is part empty."""
    patches, layers = make_clouds("random", 67, size, channels), oracle.pointnet_layers(channels, hidden)
    exact = oracle.pointnet(patches, *layers)
    errors = np.linalg.norm(run(frozen_pointnet, patches, layers, dtype) - exact, axis=1)
    assert (errors < tolerance * np.linalg.norm(exact, axis=1)).all()


def under_autocast(function, *args):
    with torch.autocast(args[0].device.type, torch.bfloat16):
        return function(*args)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_any_float_and_any_strides_give_fp32_geometry_under_autocast(run, dtype):
    wide = torch.from_numpy(make_clouds("random", 2, 120, 5)).to(run.device, dtype).requires_grad_()
    clouds, streams = wide[:, 1::2, 1:], torch.arange(4, dtype=torch.int32, device=run.device)[::2]
    exact = clouds.detach().float().cpu().numpy()
    assert_same(run(under_autocast, farthest_points, clouds[..., :3], 9), oracle.farthest_points(exact, 9))
    assert_same(run(under_autocast, group, clouds, clouds[:, 4:5, :3], 3), oracle.group(exact, exact[:, 4:5, :3], 3))
    views = run(under_autocast, augment, clouds, streams, 1)
    assert views.dtype == np.float32
    assert_allclose(views, oracle.augment(exact, [0, 2], 1), atol=1e-5)


def test_inputs_are_left_as_they_were():
    planar = torch.randn(1, 3, 40).mT
    for clouds in (planar, planar.contiguous()):
        before = clouds.clone()
        farthest_points(clouds, 4), group(clouds, clouds[:, :4], 8), augment(clouds, torch.tensor([0]), 0)
        assert torch.equal(clouds, before)


def test_empty_requests_give_empty_results(run):
    none, some = torch.zeros(0, 40, 4), torch.zeros(2, 40, 4)
    assert run(farthest_points, none, 8).shape == (0, 8)
    assert run(farthest_points, some, 0).shape == (2, 0)
    assert run(farthest_points, some, 1).tolist() == [[0], [0]]
    assert run(group, none, none[:, :8, :3], 16).shape == (0, 8, 16, 4)
    assert run(group, some, some[:, :0, :3], 16).shape == (2, 0, 16, 4)
    assert run(augment, none, torch.arange(0), 0).shape == (0, 40, 4)


@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
def test_indices_stay_inside_a_cloud_that_is_not_finite(run, poison):
    points, count = run.afford((701, 200), (41, 4))
    clouds = make_clouds("random", 2, points)
    clouds[0, 5], clouds[1] = poison, poison
    centers = clouds[:, 5 : run.afford(205, 6)]
    for index in (run(farthest_points, clouds, count), run(nearest, clouds, centers, 4)):
        assert index.min() >= 0 and index.max() < points


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (group, (torch.zeros(1, 31, 3), torch.zeros(1, 2, 3), 32), "groups of 32 from a cloud of 31"),
        (nearest, (torch.zeros(1, 31, 3), torch.zeros(1, 2, 3), 32), "groups of 32 from a cloud of 31"),
        (nearest, (torch.zeros(1, 31, 3), torch.zeros(1, 2, 3), 0), "groups of 0"),
        (nearest, (torch.zeros(1, 31, 3), torch.zeros(2, 2, 3), 4), "centres of shape"),
        (group, (torch.zeros(1, 31, 6), torch.zeros(1, 2, 6), 4), "centres of shape"),
        (farthest_points, (torch.zeros(1, 0, 3), 4), "empty cloud"),
        (farthest_points, (torch.zeros(31, 3), 4), "clouds of shape"),
        (augment, (torch.zeros(2, 31, 2), torch.arange(2), 0), "clouds of shape"),
        (augment, (torch.zeros(2, 31, 3), torch.arange(1), 0), "one stream for each"),
    ],
)
def test_impossible_shapes_are_refused(function, args, message):
    with pytest.raises(ValueError, match=message):
        function(*args)


@needs_gpu
def test_a_gpu_gets_triton_by_default():
    assert use_triton(torch.zeros(1, device="cuda").device)


@needs_gpu
@pytest.mark.parametrize("kind", ["random", "snapped"])
@pytest.mark.parametrize("points", [1024, 2048, 8192, 10_000])
def test_a_training_batch_on_a_gpu(kind, points):
    """All 512 clouds against the PyTorch twin, and the last against the oracle."""
    triton, twin = Backend("cuda-triton", "cuda"), Backend("cuda-torch", "cuda")
    clouds, streams = make_clouds(kind, 512, points), np.arange(512)
    picks = triton(farthest_points, clouds, 512)
    assert_same(picks, twin(farthest_points, clouds, 512))
    assert_same(picks[-1:], oracle.farthest_points(clouds[-1:], 512))
    centers = np.take_along_axis(clouds, picks[..., None], axis=1)
    patches = triton(group, clouds, centers, 32)
    assert_same(patches, twin(group, clouds, centers, 32))
    assert_same(patches[-1:], oracle.group(clouds[-1:], centers[-1:], 32))
    assert_allclose(triton(augment, clouds, streams, 9), twin(augment, clouds, streams, 9), atol=2e-5)
