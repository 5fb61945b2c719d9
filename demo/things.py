"""Random things from a table top and from outdoors, drawn as in furniture.py."""

from random import choice as pick
from random import randint
from random import uniform as u

import numpy as np

from .furniture import foliage
from .solids import NOTHING, Solid, ball, box, join, lathe, maybe, move, pair, plate, rod, skin, turn, vessel


def _round(profile: list[tuple[float, float]]) -> Solid:
    """A closed, smoothly turned body, from radii at heights between -1 and 1."""
    radii, heights = zip(*profile, strict=True)
    angles = np.linspace(0, np.pi, 13)
    return lathe([(np.sin(t) * np.interp(-np.cos(t), heights, radii), -np.cos(t)) for t in angles], 20)


def _wheels(w: float, radius: float, *places: float) -> Solid:
    return pair(join(*(rod((w - 0.3, radius, z), (w, radius, z), radius) for z in places)))


def _house(w: float, h: float, d: float) -> Solid:
    rise, hip = pick([0.01, u(0.15, 0.5) * w, u(0.15, 0.5) * w]), pick([0, u(0.2, 0.5) * min(w, d)])
    corners = np.array([(-1, 0, -1), (1, 0, -1), (1, 0, 1), (-1, 0, 1)]) / 2
    roof = skin([move(corners * [w + 0.6, 0, d + 0.6], y=h), move(corners * [0.01, 0, d - 2 * hip], y=h + rise)], False)
    return join(box(w, h, d)[8:16], roof, maybe(0.3, box(0.7, rise + 1, 0.7, w / 5, h, d / 4)))


def sphere() -> Solid:
    return _round([(1, -1), (1, 1)])


def fruit() -> Solid:
    whole = _round([(u(0.8, 1.15), -1), (1, -0.2), (pick([u(0.9, 1.2), u(0.45, 0.9)]), 0.7)]) * [1, u(0.8, 1.4), 1]
    return turn(join(whole, maybe(0.3, rod((0, 0.7, 0), (0.1, 1.4, 0), 0.04))), "x", pick([0, u(0, 1.6)]))


def banana() -> Solid:
    arc = [(np.sin(t), 0, np.cos(t)) for t in np.linspace(-1, 1, 8) * u(0.6, 1.1)]
    radii = u(0.13, 0.2) * np.array([0.2, 0.8, 1, 1, 1, 0.9, 0.5, 0.2])
    return join(*(rod(arc[k], arc[k + 1], radii[k], radii[k + 1]) for k in range(7)))


def carton() -> Solid:
    return box(1, u(0.2, 1.6), u(0.2, 1))


def can() -> Solid:
    return turn(lathe([(1, 0), (1, u(0.7, 4.5))], 20, caps=True), "x", pick([0, 0, 0, 0, np.pi / 2]))


def pan() -> Solid:
    h = pick([u(0.2, 0.4), u(0.7, 1.3)])
    grips = pick([rod((1, 0.9 * h, 0), (u(2, 2.8), h + 0.2, 0), 0.08), pair(box(0.3, 0.06, 0.5, 1.1, 0.85 * h))])
    return join(vessel([(u(0.75, 1), 0), (1, h)]), grips)


def dish() -> Solid:
    return vessel([(u(0.5, 0.7), 0), (1, u(0.08, 0.2))], 20)


def cutlery() -> Solid:
    w, t = u(0.05, 0.1), u(0.01, 0.04)
    tines = join(box(2 * w, t, 0.1, z=0.68), *(box(w / 3, t, 0.25, x, 0, 0.85) for x in np.linspace(-w, w, 4)))
    blade = plate([(-w / 2, 0.5), (w, 0.5), (w, 0.9), (-w / 2, 1.1)], 0, t / 3)
    head = pick([tines, ball(1.2 * w, 0.03, 0.17, z=0.8), blade])
    return join(turn(box(u(0.04, 0.09), t, 0.7, z=-0.35), "x", u(-0.15, 0.15)), move(head, z=-0.62))


def hand_tool() -> Solid:
    grip = rod((0, 0, 0), (0, 0, u(0.35, 0.55)), u(0.04, 0.08))
    shaft = rod((0, 0, 0), (0, 0, 1), u(0.012, 0.035))
    pliers = pair(join(rod((u(0.08, 0.25), 0, 0), (0, 0, 0.65), 0.035), rod((0, 0, 0.65), (0.04, 0, 1), 0.05, 0.015)))
    hammer = rod((-u(0.12, 0.2), 0, 1), (0.18, 0, 1), u(0.03, 0.06))
    wrench = join(box(u(0.07, 0.12), 0.04, 0.9, z=0.45), pair(box(0.07, 0.05, 0.22, 0.08, 0, 0.97)))
    return pick([join(grip, shaft), join(grip, shaft, hammer), pliers, wrench])


def tree() -> Solid:
    h, r = u(4, 18), u(0.18, 0.5)
    lobes = [move(sphere() * r * h * u(0.3, 0.7), *np.random.normal([0, 0.68 * h, 0], r * h / 2.5)) for _ in range(9)]
    tiers = [lathe([(r * h * (1.1 - t), t * h), (0.1, (t + 0.25) * h)]) for t in np.linspace(u(0.1, 0.3), 0.8, 5)]
    crown = pick([join(*lobes), join(*lobes), join(*tiers)])
    leaves = crown.mean(1, keepdims=True)
    leaves = leaves + np.random.normal(0, 0.02 * h, leaves.shape) + np.random.normal(0, 0.015 * h, crown.shape)
    return join(rod((0, 0, 0), (0, 0.8 * h, 0), 0.02 * h), pick([leaves, leaves, crown, foliage(1, r) * h]))


def building() -> Solid:
    w, h, d = u(6, 18), pick([u(2.5, 7), u(2.5, 7), u(6, 25)]), u(8, 25)
    wings = [
        move(turn(_house(u(3, w), u(0.6, 1) * h, u(4, d)), "y", pick([0, np.pi / 2])), u(-w, w) / 2, 0, u(-d, d) / 2)
        for _ in range(randint(0, 3))
    ]
    return join(_house(w, h, d), *wings)


def fence() -> Solid:
    def stretch() -> Solid:
        w, h = u(3, 18), u(1, 2.2)
        pales = join(*(box(0.08, h, 0.03, x) for x in np.arange(0, w, pick([0.2, 0.5, 2]))))
        rails = join(*(box(w, 0.08, 0.04, w / 2, y) for y in np.linspace(0.2, 0.9, randint(2, 4)) * h))
        return pick([join(pales, rails), box(w, h, 0.04, w / 2)])

    return join(stretch(), maybe(0.4, turn(stretch(), "y", pick([np.pi / 2, u(1, 3)]))))


def pole() -> Solid:
    h, reach = u(4, 13), u(0.6, 2.5)
    arms = join(*(box(u(1.2, 2.8), 0.12, 0.12, y=h - u(0.2, 2.5)) for _ in range(randint(1, 3))))
    lamp = join(rod((0, h, 0), (reach, h + 0.4, 0), 0.05), ball(0.4, 0.1, 0.18, reach, h + 0.4))
    wires = maybe(0.3, *(rod((x, h - 0.3, -u(0, 5)), (x, h - 0.3, u(0, 5)), 0.02) for x in (-0.8, 0, 0.8)))
    top = pick([join(arms, wires), join(arms, wires), lamp, pair(lamp), box(0.7, 0.7, 0.03, y=h - 0.7), NOTHING])
    return join(rod((0, 0, 0), (0, h, 0), u(0.06, 0.16), 0.07), top)


def truck() -> Solid:
    length, h = u(4, 10), pick([u(0.6, 1), u(2, 2.9)])
    cab = join(box(2.3, u(1.6, 2.2), 1.8, 0, 0.5, 1), maybe(0.5, box(2, 1.1, 1.2, 0, 0.5, 2.4)))
    return join(cab, box(2.4, h, length, 0, 0.9, -length / 2), _wheels(1.2, 0.5, 1, 1.2 - length))
