"""The kernels against the oracle on clouds and sizes that hypothesis makes up."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from refine3d.kernels.augment import augment
from refine3d.kernels.fps import farthest_points
from refine3d.kernels.knn import group
from tests import kernel_oracle as oracle
from tests.kernel_backends import BACKENDS

pytestmark = [
    pytest.mark.parametrize("run", BACKENDS, ids=lambda backend: backend.name),
    pytest.mark.filterwarnings("ignore:overflow encountered"),
]


@st.composite
def clouds(draw):
    """Short clouds of any floats, with many repeats, or longer ones of a hard kind."""
    batch, channels = draw(st.integers(1, 2)), draw(st.integers(3, 6))
    if draw(st.booleans()):
        shape = (batch, draw(st.integers(1, 70)), channels)
        return draw(arrays(np.float32, shape, elements=st.floats(-8, 8, width=32)))
    kind, points = draw(st.sampled_from(list(oracle.KINDS))), draw(st.integers(1, 2500))
    return oracle.make_clouds(kind, batch, points, channels, seed=draw(st.integers(0, 2**32)))


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def test_fps(run):
    @examples(run.afford(100, 20))
    @given(clouds(), st.integers(1, run.afford(300, 10)))
    def check(xyz, count):
        assert_array_equal(run(farthest_points, xyz, count), oracle.farthest_points(xyz, count))

    check()


def test_group(run):
    @examples(run.afford(100, 10))
    @given(clouds(), st.integers(1, 32), st.integers(0, 2500))
    def check(xyz, size, first):
        centers, size = np.roll(xyz, first, axis=1)[:, : run.afford(100, 1), :3], min(size, xyz.shape[1])
        assert_array_equal(run(group, xyz, centers, size), oracle.group(xyz, centers, size))

    check()


def test_augment(run):
    @examples(15)
    @given(st.integers(1, 600), arrays(np.int64, 2), st.integers(-(2**63), 2**64), st.floats(0, 1), st.floats(0, 0.1))
    def check(points, streams, seed, scale, jitter):
        args = oracle.make_clouds("random", 2, points), streams, seed, scale, jitter
        assert_allclose(run(augment, *args), oracle.augment(*args), atol=5e-5)

    check()
