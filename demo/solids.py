"""Boxes, rods and turned profiles as arrays of triangles (F, 3, 3), with y up and the front towards +z."""

import random
from collections.abc import Sequence
from itertools import product

import numpy as np

Solid = np.ndarray
Vector = Sequence[float] | np.ndarray
NOTHING = np.empty((0, 3, 3))


def skin(rings: Sequence[Vector] | np.ndarray, caps: bool = True) -> Solid:
    """The surface through a stack of closed rings of points."""
    stack = np.array(rings, float)
    if caps:
        first, last = (np.broadcast_to(ring.mean(0), ring.shape) for ring in stack[[0, -1]])
        stack = np.stack([first, *stack, last])
    a, b = stack[:-1], stack[1:]
    c, d = np.roll(a, 1, axis=1), np.roll(b, 1, axis=1)
    return np.stack([np.stack([a, b, c], 2), np.stack([c, b, d], 2)]).reshape(-1, 3, 3)


def join(*solids: Solid) -> Solid:
    return np.concatenate(solids)


def maybe(chance: float, *solids: Solid) -> Solid:
    return join(*solids) if random.random() < chance else NOTHING


def move(solid: Solid, x: float = 0, y: float = 0, z: float = 0) -> Solid:
    return solid + np.array([x, y, z])


def turn(solid: Solid, axis: str, angle: float) -> Solid:
    i, j = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[axis]
    matrix = np.eye(3)
    matrix[[i, i, j, j], [i, j, i, j]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
    return solid @ matrix.T


def pair(solid: Solid) -> Solid:
    """The solid and its mirror image across x = 0."""
    return join(solid, solid * [-1, 1, 1])


def around(solid: Solid, count: int) -> Solid:
    return join(*(turn(solid, "y", 2 * np.pi * k / count) for k in range(count)))


def lathe(profile: Sequence[tuple[float, float]], sides: int = 14, caps: bool = False) -> Solid:
    """A profile of (radius, height) turned about y. Four sides give a square of half-width `radius`."""
    angle = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    ring = np.stack([np.cos(angle), 0 * angle, np.sin(angle)], 1) / np.cos(np.pi / sides)
    return skin(np.array([move(radius * ring, y=height) for radius, height in profile]), caps)


def vessel(profile: list[tuple[float, float]], sides: int = 14, wall: float = 0.9) -> Solid:
    """An open container, often with an inner wall."""
    outer = lathe([(0, profile[0][1]), *profile], sides)
    return join(outer, maybe(0.65, move(outer * [wall, 0.95, wall], y=0.05 * profile[-1][1])))


def box(w: float, h: float, d: float, x: float = 0, y: float = 0, z: float = 0) -> Solid:
    """A box that stands on (x, y, z)."""
    return move(lathe([(0.5, 0), (0.5, 1)], 4, caps=True) * [w, h, d], x, y, z)


def ball(w: float, h: float, d: float, x: float = 0, y: float = 0, z: float = 0) -> Solid:
    """An ellipsoid of these half-axes, centred on (x, y, z)."""
    return move(lathe([(np.sin(t), np.cos(t)) for t in np.linspace(0, np.pi, 7)], 10) * [w, h, d], x, y, z)


def rod(start: Vector, end: Vector, radius: float, end_radius: float | None = None) -> Solid:
    x, y, z = np.subtract(end, start)
    solid = lathe([(radius, 0), (end_radius or radius, np.sqrt(x * x + y * y + z * z))], 8, caps=True)
    return move(turn(turn(solid, "x", np.arctan2(np.hypot(x, z), y)), "y", np.arctan2(x, z)), *start)


def plate(outline: Sequence[tuple[float, float]] | np.ndarray, y: float, thickness: float) -> Solid:
    """An outline in (x, z), raised into a horizontal slab."""
    return skin(np.array([[(x, level, z) for x, z in outline] for level in (y, y + thickness)]))


def legs(w: float, h: float, d: float, thickness: float) -> Solid:
    x, z = (w - thickness) / 2, (d - thickness) / 2
    return join(*(box(thickness, h, thickness, i * x, 0, k * z) for i, k in product((-1, 1), repeat=2)))


def carcass(w: float, h: float, d: float, shelves: int, bays: int, thickness: float, back: bool) -> Solid:
    """Open shelving."""
    boards = [box(w, thickness, d, y=y) for y in np.linspace(0, h - thickness, shelves + 1)]
    boards += [box(thickness, h, d, x) for x in np.linspace(-w / 2, w / 2, bays + 1)]
    return join(*boards, *[box(w, h, thickness, z=-d / 2)] * back)
