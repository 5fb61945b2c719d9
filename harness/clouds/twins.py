"""Tell a copy of a shape by its content, whatever its name, format, unit, position, row order or rounding."""

import numpy as np

from .shapes import Shape
from .strays import distinct

# A direction and a phase each. Runs store signatures, so these must never change.
WAVES = np.random.RandomState(0).normal(0, 2, (4, 12)).astype(np.float32)


def signature(shape: Shape, finite: np.ndarray) -> np.ndarray:
    """How far a copy may differ, the shape's radius, its area, and the mean of some waves over its distinct points.

    Rounding errors average out of such a mean. Another scan of the same object moves it by about 1 / sqrt(points).
    """
    points = distinct(shape.points[finite])[0]
    points -= points.mean(0)
    radius = np.sqrt(np.einsum("nd,nd->", points, points) / len(points))
    waves = np.cos((points / radius).astype(np.float32) @ WAVES[:3] + WAVES[3]).mean(0, dtype=np.float64)
    area = 0.0
    if shape.faces is not None:
        a, b, c = shape.points[shape.faces].transpose(1, 0, 2)
        area = np.nansum(np.linalg.norm(np.cross(b - a, c - a), axis=1))
    return np.array([min(0.1 / len(points) ** 0.5, 3e-3), np.log(radius), np.log1p(area / radius**2) / 4, *waves])


def pairs(first: np.ndarray, second: np.ndarray, sized: bool) -> list[tuple[int, int]]:
    """Which rows of two tables of signatures are the same shape. If `sized`, they must also be equally large."""
    from scipy.spatial import KDTree

    start = 1 if sized else 2
    near = KDTree(second[:, start:]).query_ball_point(first[:, start:], first[:, 0], p=np.inf, return_sorted=True)
    return [(row, other) for row, others in enumerate(near) for other in others]
