"""Our own version of ModelNet-C's seven corruptions (Ren, Pan and Liu, ICML 2022), at level 2.

Each takes one (N, 6) cloud in the unit ball. The recipe's point counts are for N = 1,024 and shrink with N.
"""

import hashlib

import numpy as np
from numpy.random import Generator

from ..clouds.sampling import normalize

POINTS = 1024


def add_global(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """30 more points, anywhere in the unit ball."""
    added = cloud[rng.integers(len(cloud), size=_share(30, cloud))]
    direction = rng.normal(size=(len(added), 3))
    added[:, :3] = direction / _radius(direction) * np.cbrt(rng.random((len(added), 1)))
    return np.concatenate([cloud, added])


def add_local(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """300 more points, in Gaussian blobs on the surface. Those that leave the unit ball are mirrored back in."""
    sizes = _clusters(cloud, rng)
    added = cloud[rng.integers(len(cloud), size=len(sizes)).repeat(sizes)]
    spread = rng.uniform(0.075, 0.125, len(sizes)).repeat(sizes)
    xyz = added[:, :3] + spread[:, None] * rng.normal(size=(len(added), 3))
    added[:, :3] = xyz / np.maximum(_radius(xyz) ** 2, 1)
    return np.concatenate([cloud, added])


def dropout_global(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """Half of the points, at random."""
    return cloud[rng.permutation(len(cloud))[: _share(512, cloud)]]


def dropout_local(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """300 points fewer, in holes around random points."""
    for size in _clusters(cloud, rng):
        offset = cloud[:, :3] - cloud[rng.integers(len(cloud)), :3]
        cloud = np.delete(cloud, np.einsum("nc,nc->n", offset, offset).argpartition(size)[:size], axis=0)
    return cloud


def rotate(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """Up to 18 degrees about each axis."""
    from scipy.spatial.transform import Rotation

    turn = Rotation.from_euler("xyz", rng.uniform(-18, 18, 3), degrees=True)
    return _moved(cloud, cloud[:, :3] @ turn.as_matrix())


def scale(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """Each axis stretched or squeezed up to 1.8 times, then back into the unit ball."""
    return _moved(cloud, normalize(cloud[:, :3] * rng.uniform(1 / 1.8, 1.8, 3)))


def jitter(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """Gaussian noise of 0.03, unclipped."""
    return _moved(cloud, rng.normal(cloud[:, :3], 0.03))


CORRUPTIONS = {f.__name__: f for f in (add_global, add_local, dropout_global, dropout_local, rotate, scale, jitter)}


def corrupt(cloud: np.ndarray, kind: str, sample: str) -> np.ndarray:
    """The sample's name is the seed, so its corruption is the same in every batch and every run."""
    seed = int.from_bytes(hashlib.sha256(ascii((kind, sample)).encode()).digest())
    return CORRUPTIONS[kind](cloud, np.random.default_rng(seed))


def _share(count: int, cloud: np.ndarray) -> int:
    return round(count * len(cloud) / POINTS)


def _clusters(cloud: np.ndarray, rng: Generator) -> np.ndarray:
    """The sizes of one to seven clusters that share 300 points."""
    count = rng.integers(1, 8)
    return rng.multinomial(_share(300, cloud), np.full(count, 1 / count))


def _radius(xyz: np.ndarray) -> np.ndarray:
    return np.linalg.norm(xyz, axis=1, keepdims=True)


def _moved(cloud: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    return np.hstack([xyz, cloud[:, 3:]], dtype=cloud.dtype)
