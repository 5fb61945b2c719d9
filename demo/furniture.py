"""Random furniture, fittings and vehicles, which give pre-training the variety that 820 meshes lack.

Each function draws one object, in metres or in any other unit. Its name is the caption.
"""

import itertools
from random import choice as pick
from random import randint
from random import uniform as u

import numpy as np

from .solids import (
    NOTHING,
    Solid,
    around,
    ball,
    box,
    carcass,
    join,
    lathe,
    legs,
    maybe,
    move,
    pair,
    plate,
    rod,
    skin,
    turn,
    vessel,
)


def _chest(w: float, h: float, d: float, rows: int, columns: int, foot: float) -> Solid:
    """A closed cabinet with drawers or doors."""
    parts = [carcass(w, h, d, pick([1, rows]), pick([1, columns]), 0.02, True) if u(0, 1) < 0.5 else box(w, h, d)]
    hollow = u(0, 1) < 0.3
    for row, column in np.ndindex(rows, columns):
        x, y = ((column + 0.5) / columns - 0.5) * w, row * h / rows
        parts += [
            box(0.95 * w / columns, 0.92 * h / rows, 0.02, x, y, d / 2),
            ball(0.03, 0.015, 0.03, x, y + h / rows / 2, d / 2 + 0.02),
        ]
        if hollow and rows > 1:
            parts.append(box(0.9 * w / columns, 0.8 * h / rows, 0.9 * d, x, y))
    top = maybe(0.6, box(w + u(0, 0.08), 0.03, d + u(0, 0.06), y=h))
    return join(move(join(*parts, top), y=foot), legs(w, foot, d, u(0.03, 0.07)))


def _support(w: float, h: float, d: float, thickness: float) -> Solid:
    """Four legs, two panels or a pedestal."""
    rails = maybe(0.4, move(pair(box(thickness, thickness, d, w / 2 - thickness)), y=u(0.1, 0.5) * h))
    four = join(legs(w, h, d, thickness), rails)
    foot = pick(
        [
            lathe([(0.4 * d, 0), (thickness, 0.06 * h)]),
            around(rod((0, 0.15 * h, 0), (0.5 * d, 0, 0), thickness / 2), randint(3, 5)),
        ]
    )
    return pick([four, four, four, pair(box(thickness, h, d, w / 2)), join(foot, rod((0, 0, 0), (0, h, 0), thickness))])


def _back(w: float, h: float, thickness: float, y: float, z: float) -> Solid:
    posts = pair(box(thickness, h, thickness, w / 2))
    slats = join(
        posts,
        box(w, 0.15 * h, thickness, y=0.85 * h),
        *(box(0.03, h, 0.015, x) for x in np.linspace(-w / 2, w / 2, randint(3, 7))),
    )
    rails = join(
        posts, *(box(w, u(0.15, 0.25) * h, thickness / 2, y=level * h) for level in (0.2, 0.5, 0.8)[randint(0, 2) :])
    )
    return move(turn(pick([box(w, h, thickness), slats, rails]), "x", -u(0, 0.25)), y=y, z=z)


def foliage(height: float, spread: float) -> Solid:
    parts, size, narrow, stem = [], u(0.08, 0.3), u(0.15, 0.7), u(0, 0.7)
    for _ in range(randint(6, 45)):
        base = np.array([0, stem * height * u(0.3, 1), 0])
        tip = np.array([0, u(max(stem, 0.2), 1) * height, u(0.1, 1) * spread])
        leaf = plate([(0, -size / 2), (narrow * size / 2, 0), (0, size), (-narrow * size / 2, 0)], 0, 0.001)
        leaf = move(turn(turn(leaf, "z", u(-0.7, 0.7)), "x", u(-1.3, 0.8)), *tip)
        parts.append(turn(join(rod(base, tip, 0.004), leaf), "y", u(0, 6.3)))
    return join(*parts, rod((0, 0, 0), (0, stem * height + 0.01, 0), 0.012))


def _tap(y: float, z: float) -> Solid:
    h = u(0.06, 0.25)
    return move(
        join(
            rod((0, 0, 0), (0, h, 0), 0.015),
            rod((0, h, 0), (0, 0.9 * h, 0.15), 0.013),
            maybe(0.5, pair(box(0.04, 0.05, 0.04, 0.1))),
        ),
        y=y,
        z=z,
    )


def _basin(w: float, h: float, d: float, rim: float) -> Solid:
    """A hollow whose rim lies at y = h."""
    floor, outside = u(0.25, 0.42), pick([0.5, u(0.3, 0.5)])
    profile = [(0, 0.1), (floor, 0.15), (0.5 - rim, 1), (0.5, 1), (0.5, 0.9), (outside, 0), (0, 0)]
    return lathe(profile[: pick([5, 6, 7])], pick([4, 14])) * [w, h, d]


def airplane() -> Solid:
    r, span, sweep, chord, z = u(0.04, 0.08), u(0.3, 0.6), u(0, 0.3), u(0.12, 0.35), u(0.05, 0.25)
    body = turn(lathe([(0.01, -0.5), (r, -0.2), (r, 0.35), (0.6 * r, 0.45), (0, 0.52)]), "x", np.pi / 2)
    wing = plate([(0, z), (span, z - sweep), (span, z - sweep - u(0.03, 0.1)), (0, z - chord)], 0, 0.012)
    tail = plate([(0, -0.33), (u(0.14, 0.22), -0.46), (0.17, -0.51), (0, -0.48)], 0, 0.008)
    engine = maybe(0.6, rod((0.35 * span, -0.04, z - sweep / 2), (0.35 * span, -0.04, z + 0.05), 0.03))
    return join(body, pair(join(turn(wing, "z", u(0, 0.12)), tail, engine)), turn(tail, "z", np.pi / 2))


def bathtub() -> Solid:
    w, h, d = u(1.4, 1.9), u(0.4, 0.65), pick([u(0.65, 0.95), u(0.7, 1.4)])
    return join(_basin(w, h, d, u(0.03, 0.1)), maybe(0.3, box(w, h, d)[:24]), maybe(0.4, _tap(h, -0.45 * d)))


def bed() -> Solid:
    w, d, foot, h = u(0.95, 1.9), u(1.9, 2.2), pick([0, u(0.05, 0.3)]), u(0.2, 0.45)
    pillows = maybe(0.7, pair(ball(w / 4.5, 0.08, 0.2, w / 4, foot + h + 0.05, 0.3 - d / 2)))
    head = maybe(0.9, pick([box(w * u(1, 1.2), u(0.8, 1.4), 0.07, z=-d / 2), _back(w, u(0.8, 1.3), 0.06, 0, -d / 2)]))
    frame = maybe(0.5, box(w + u(0, 0.2), 0.15, d + 0.1, y=foot))
    return join(
        legs(w, foot, d, 0.07),
        box(w, h, d, y=foot),
        frame,
        pillows,
        head,
        maybe(0.4, box(w, u(0.5, 0.9), 0.06, z=d / 2)),
    )


def bench() -> Solid:
    w, h, d, t = u(1.1, 2.2), u(0.38, 0.5), u(0.35, 0.55), u(0.03, 0.08)
    seat = pick([box(w, t, d, y=h), join(*(box(w, 0.03, d / 5, 0, h, z) for z in np.linspace(-0.4 * d, 0.4 * d, 4)))])
    arms = maybe(0.5, pair(join(box(t, t, d, w / 2, h + 0.22), box(t, 0.22, t, w / 2, h, d / 2))))
    base = pick([legs(0.95 * w, h, d, t), pair(box(t, h, d, u(0.35, 0.5) * w))])
    return join(seat, base, maybe(0.6, _back(w, u(0.35, 0.5), 0.04, h, -d / 2), arms))


def bookshelf() -> Solid:
    w, h, d, shelves = u(0.6, 2), u(1, 2.2), u(0.25, 0.42), randint(3, 6)
    books = [
        box(u(0.05, 0.3), 0.7 * h / shelves, 0.7 * d, u(-0.4, 0.4) * w, randint(0, shelves - 1) * h / shelves)
        for _ in range(12)
    ]
    return join(
        carcass(w, h, d, shelves, randint(1, int(1 + 2 * w)), u(0.015, 0.04), u(0, 1) < 0.65), maybe(0.3, *books)
    )


def bottle() -> Solid:
    r, shoulder, neck = u(0.11, 0.23), u(0.5, 0.75), u(0.035, 0.08)
    profile = [
        (0.9 * r, 0),
        (r, 0.04),
        (r * u(0.85, 1), 0.3),
        (r, shoulder),
        (neck, shoulder + u(0.08, 0.22)),
        (neck, 1),
    ]
    return vessel(profile) * [1, 1, pick([1, 1, 1, 0.6])]


def bowl() -> Solid:
    h, foot, curve = u(0.4, 1), u(0.25, 0.55), u(0.35, 0.8)
    return vessel([(foot + (1 - foot) * t**curve, t * h) for t in (0, 0.1, 0.3, 0.6, 1)])


def car() -> Solid:
    w, h, roof, rear, wheel = u(0.8, 0.95), u(0.7, 1), u(0.35, 0.7), u(-2, -1), u(0.3, 0.42)
    tops = [
        (-2.2, 0.8 * h),
        (rear - 0.15, h),
        (rear + 0.4, h + roof),
        (u(0, 0.6), h + roof),
        (1.1, h),
        (2.2, u(0.6, 0.9) * h),
    ]
    body = skin(
        np.array(
            [
                [(-w, 0.25, z), (w, 0.25, z), (w, 0.75 * h, z), (0.75 * w, y, z), (-0.75 * w, y, z), (-w, 0.75 * h, z)]
                for z, y in tops
            ]
        )
    )
    wheels = [rod((w - 0.25, wheel, z), (w, wheel, z), wheel * size) for z in (-1.35, 1.4) for size in (1, 0.7)]
    seats = maybe(
        0.6, *(join(box(0.55, 0.2, 0.5, 0.4, 0.35, z), box(0.55, 0.7, 0.15, 0.4, 0.4, z - 0.3)) for z in (-0.7, 0.3))
    )
    return join(body, pair(join(*wheels, seats)))


def chair() -> Solid:
    w, h, d, t = u(0.4, 0.62), u(0.36, 0.5), u(0.4, 0.58), u(0.02, 0.05)
    arm = pick(
        [
            join(box(0.04, 0.03, d, w / 2, h + 0.24), box(t, 0.24, t, w / 2, h, 0.45 * d)),
            box(u(0.03, 0.15), 0.28, d, w / 2, h),
        ]
    )
    back = _back(w, u(0.35, 0.7), pick([t, u(0.04, 0.12)]), h, -d / 2)
    base = box(w, h - 0.05, d, y=0.05) if u(0, 1) < 0.12 else _support(w, h, d, t)
    return join(base, box(w, u(0.02, 0.12), d, y=h), back, maybe(0.4, pair(arm)))


def cone() -> Solid:
    r = u(0.18, 0.6)
    return join(lathe([(r, 0), (u(0, 0.06), 1)], caps=u(0, 1) < 0.6), maybe(0.55, box(2.8 * r, 0.04, 2.8 * r)))


def cup() -> Solid:
    h, foot, stem = u(1.3, 3.4), u(0.55, 1), u(0.5, 2.5)
    arc = [(0.9 + 0.7 * np.sin(t), h / 2 + 0.3 * h * np.cos(t), 0) for t in np.linspace(0, np.pi, 6)]
    handle = maybe(0.6, *(rod(a, b, 0.11) for a, b in itertools.pairwise(arc)))
    mug = join(vessel([(foot, 0), (pick([foot + 2, 2 * foot + 1]) / 3, h / 3), (1, h)]), handle)
    goblet = vessel([(0.1, 0), (u(0.5, 0.8), 0.15 * h), (u(0.9, 1.1), 0.4 * h), (u(0.8, 1.1), 0.75 * h)])
    base = lathe([(0, -stem), (u(0.6, 0.9), -stem), (u(0.08, 0.25), 0.2 - stem), (0.1, 0)])
    return pick([mug, mug, mug, join(goblet, base)])


def curtain() -> Solid:
    w, depth, folds, gap = u(0.25, 1.8), u(0.012, 0.06), u(20, 90), pick([0, 0, u(0.1, 0.35)])
    x = np.linspace(gap, 0.5, 40) * w
    outline = np.stack([x, depth * np.sin(folds * x)], 1)
    cloth = skin(np.array([[(x, y, z) for x, z in [*outline, *outline[::-1]]] for y in (0, 1)]), caps=False)
    return join(pair(cloth), maybe(0.5, rod((-0.55 * w, 1, 0), (0.55 * w, 1, 0), 0.012)))


def desk() -> Solid:
    w, h, d = u(1.1, 1.9), u(0.7, 0.8), u(0.55, 0.85)
    foot = pick([0, u(0, 0.4)])
    drawers = move(_chest(0.4, h - foot, d, randint(1, 3), 1, foot), w / 2 - 0.2)
    sides = pick([pair(box(0.03, h, d, w / 2)), legs(w, h, d, 0.05)])
    extras = [
        maybe(0.5, box(w, 0.6 * h, 0.02, 0, 0.4 * h, -d / 2)),
        maybe(0.2, move(carcass(w, u(0.2, 0.8), 0.25, 2, 3, 0.02, True), 0, h, -d / 3)),
    ]
    wing = maybe(0.25, box(0.55, 0.03, 1, 0.27 - w / 2, h, d / 2 + 0.5), box(0.55, h, 0.03, 0.27 - w / 2, 0, d / 2 + 1))
    return join(box(w, 0.035, d, y=h), sides, pick([drawers, drawers, pair(drawers), NOTHING]), *extras, wing)


def door() -> Solid:
    w = pick([u(0.7, 1), u(0.7, 1), u(1.3, 1.7)])
    frame = maybe(0.55, carcass(w + 0.05, 2.1, u(0.08, 0.2), 1, 1, u(0.04, 0.1), False))
    return join(box(w, 2.05, u(0.03, 0.06)), frame, maybe(0.7, box(0.12, 0.03, 0.16, 0.4 * w, 1)))


def dresser() -> Solid:
    w, h = u(0.7, 1.7), u(0.7, 1.35)
    return join(
        _chest(w, h, u(0.42, 0.58), randint(3, 5), randint(1, 2), pick([0, u(0.03, 0.15)])),
        maybe(0.1, box(0.7 * w, 0.8, 0.03, 0, h, -0.2)),
    )


def flower_pot() -> Solid:
    r, h = u(0.15, 0.3), u(0.25, 0.5)
    pot = vessel([(u(0.5, 0.9) * r, 0), (u(0.85, 1.15) * r, 0.6 * h), (r, h)], pick([4, 14, 14]))
    return join(pot, maybe(0.7, move(foliage(u(0.4, 0.9), u(0.15, 0.4)) * u(0.5, 0.8), y=0.85 * h)))


def glass_box() -> Solid:
    w, h, d = u(1, 2.2), u(0.5, 1.1), u(0.6, 1.1)
    panes = box(w, h, d)[: pick([16, 24, 24])]
    return join(panes, maybe(0.6, panes * [0.97, 0.97, 0.97]), maybe(0.3, box(1.04 * w, u(0.03, 0.15), 1.04 * d)))


def guitar() -> Solid:
    w, t = u(0.15, 0.2), u(0.03, 0.11)
    half = [
        (0.6 * w, 0),
        (w, 0.08),
        (w, 0.18),
        (0.65 * w, 0.28),
        (0.8 * w, 0.38),
        (0.6 * w, u(0.42, 0.52)),
        (0.03, 0.43),
    ]
    body = turn(plate([*half, *((-x, z) for x, z in half[::-1])], 0, t), "x", -np.pi / 2)
    return turn(
        join(body, box(0.05, u(0.55, 0.65), 0.025, y=0.35), box(0.08, 0.16, 0.02, y=0.92)),
        "x",
        pick([0, np.pi / 2, np.pi / 2]),
    )


def keyboard() -> Solid:
    d, h = u(0.28, 0.45), u(0.015, 0.04)
    keys = [
        box(0.04, 0.015, d / 7, x, h, z * d) for x in np.linspace(-0.46, 0.46, 18) for z in np.linspace(-0.36, 0.36, 5)
    ]
    return turn(join(box(1, h, d), *keys), "x", u(0, 0.1))


def lamp() -> Solid:
    h, r = pick([u(0.3, 0.6), u(1, 1.7)]), u(0.12, 0.25)
    shade = pick(
        [lathe([(r, 0), (u(0.3, 1) * r, u(0.15, 0.3))]), ball(r, r, r), lathe([(r, 0), (0.8 * r, r / 2), (0.02, r)])]
    )
    stem = lathe(
        [(0, 0), (u(0.08, 0.17), 0), (0.1, 0.03), (0.012, 0.04), (pick([0.012, u(0.02, 0.1)]), 0.3 * h), (0.012, h)]
    )
    reach = pick([0, 0, u(0.15, 0.5)])
    standing = join(stem, rod((0, h - 0.01, 0), (reach, h + reach / 2, 0), 0.012), move(shade, reach, h - 0.05))
    return pick(
        [standing, standing, standing, join(shade, rod((0, 0.1, 0), (0, h, 0), 0.008), box(0.1, 0.03, 0.1, y=h))]
    )


def laptop() -> Solid:
    d = u(0.62, 0.8)
    return join(box(1, u(0.02, 0.06), d, z=d / 2), turn(box(1, d, u(0.01, 0.03)), "x", -u(0, 0.55)))


def mantel() -> Solid:
    w, h, d, post, lintel = u(1.2, 2), u(1, 1.4), pick([u(0.12, 0.3), u(0.3, 0.65)]), u(0.15, 0.45), u(0.2, 0.5)
    posts, shelf = pair(box(post, h, d, (w - post) / 2)), box(w + u(0, 0.25), u(0.03, 0.1), d + u(0, 0.2), y=h)
    parts = [posts, box(w, lintel, d, y=h - lintel), shelf, maybe(0.4, box(w, h, 0.02, z=-d / 2))]
    opening = carcass(w - 2 * post, h - lintel, d * u(0.6, 1.2), 1, 1, 0.02, True)
    hearth = maybe(0.4, box(w + 0.1, u(0.03, 0.15), d + u(0.1, 0.5), z=0.1))
    return join(*parts, hearth, maybe(0.3, opening), maybe(0.1, box(0.7 * w, u(0.3, 1), d, y=h)))


def monitor() -> Solid:
    h, lift = u(0.55, 0.85), u(0.06, 0.25)
    foot = pick([box(u(0.3, 0.6), 0.025, u(0.2, 0.4)), ball(u(0.17, 0.3), 0.02, 0.17)])
    screen = join(box(1, h, u(0.025, 0.1)), maybe(0.3, box(0.7, 0.7 * h, u(0.05, 0.2), 0, 0.15 * h, -0.07)))
    return join(foot, box(u(0.06, 0.25), lift + h / 3, 0.05, z=-0.05), move(turn(screen, "x", -u(0, 0.15)), y=lift))


def night_stand() -> Solid:
    w, h, d = u(0.42, 0.7), u(0.5, 0.75), u(0.36, 0.52)
    foot = pick([0, u(0.03, 0.15), u(0.3, 0.7) * h])
    chest = _chest(w, h - foot, d, randint(1, 3), 1, foot)
    open_sides = maybe(0.5, carcass(w, foot, d, 1, 1, 0.02, True))
    return join(chest, pick([NOTHING, open_sides, box(w, 0.02, d, y=0.3 * foot)]))


def person() -> Solid:
    parts = [ball(0.09, 0.12, 0.1, y=1.66), ball(u(0.17, 0.23), 0.36, u(0.11, 0.16), y=1.2)]
    out = pick([u(0.1, 0.4), u(0.1, 1.5)])
    for side in (-1, 1):
        shoulder, stride = np.array([0.19 * side, 1.45, 0]), u(-0.15, 0.15)
        elbow = shoulder + 0.3 * np.array([side * np.sin(out), -np.cos(out), u(-0.3, 0.3)])
        hand = elbow + 0.33 * np.array([side * np.sin(out), -np.cos(out) * u(0, 1), u(0, 0.7)])
        heel = (side * u(0.08, 0.22), 0, stride)
        parts += [
            rod(shoulder, elbow, 0.05),
            rod(elbow, hand, 0.04),
            rod((0.09 * side, 0.95, 0), heel, 0.09, 0.05),
            box(0.09, 0.07, 0.25, heel[0], 0, stride + 0.06),
        ]
    return join(*parts)


def piano() -> Solid:
    h, d, tail = u(1, 1.35), u(0.3, 0.45), u(1.3, 2.1)
    upright = join(
        box(1.5, h, d),
        box(1.5, 0.12, 0.3, 0, 0.62, d / 2 + 0.15),
        pair(box(0.07, 0.62, pick([0.07, 0.3]), 0.7, 0, d / 2 + 0.2)),
    )
    outline = [
        (0, 0),
        (1.5, 0),
        (1.5, -0.35 * tail),
        (0.95, -0.6 * tail),
        (0.75, -0.95 * tail),
        (0.3, -tail),
        (0, -0.9 * tail),
    ]
    posts = [box(0.09, 0.62, 0.09, x, 0, z) for x, z in ((0.08, 0), (1.42, 0), (0.4, -0.85 * tail))]
    lid = move(turn(plate(outline, 0, 0.025), "z", pick([0, u(0.4, 0.7), u(0.4, 0.7)])), y=0.95)
    grand = join(plate(outline, 0.62, 0.32), *posts, lid, box(1.5, 0.12, 0.25, 0.75, 0.62, 0.12))
    return pick([upright, move(grand, -0.75, 0, 0.2), move(grand, -0.75, 0, 0.2)])


def plant() -> Solid:
    return join(
        foliage(u(0.4, 1.3), u(0.15, 0.6)),
        maybe(0.5, move(vessel([(u(0.06, 0.1), 0), (u(0.1, 0.14), 0.18)]), y=-0.16)),
    )


def radio() -> Solid:
    h, d = u(0.35, 0.75), u(0.2, 0.45)
    dials = [rod((x, h / 2, d / 2), (x, h / 2, d / 2 + 0.03), u(0.04, 0.16)) for x in (-0.3, 0.3)]
    handle = maybe(0.4, move(carcass(0.8, 0.15, 0.05, 1, 1, 0.03, False), y=h - 0.03))
    rounded = turn(lathe([(0.3, -0.5), (0.5, -0.4), (0.5, 0.4), (0.3, 0.5)], caps=True), "z", np.pi / 2)
    case = pick([box(1, h, d), box(1, h, d), move(rounded * [1, h, d], y=h / 2), box(1, u(0.2, 0.35), u(0.6, 0.9))])
    return join(case, *dials, handle, maybe(0.4, rod((0.4, h, 0), (u(-0.2, 0.6), h + u(0.3, 0.8), 0), 0.012)))


def range_hood() -> Solid:
    lip, slope, d, curve = u(0.03, 0.2), pick([0.01, u(0.1, 0.3), u(0.2, 0.7)]), u(0.4, 0.8), pick([1, u(0.35, 1)])
    flue, deep = pick([u(0.11, 0.22), u(0.11, 0.22), u(0.25, 0.5)]), u(0.22, 0.35)
    canopy = [(0.5 + (flue - 0.5) * t**curve, d + (deep - d) * t**curve, lip + slope * t) for t in (0, 0.2, 0.5, 1)]
    levels = [(0.5, d, 0), *canopy, (flue, deep, lip + slope + u(0.05, 0.9 - flue))]
    back = pick([0, 0, 0.5])
    rings = [[(-x, y, -back * z), (x, y, -back * z), (x, y, z - back * z), (-x, y, z - back * z)] for x, z, y in levels]
    return join(skin(np.array(rings), caps=u(0, 1) < 0.7), maybe(0.5, box(1, lip, d, z=d / 2 - back * d)))


def sink() -> Solid:
    w, h, d = u(0.4, 0.75), u(0.12, 0.25), u(0.38, 0.55)
    basin = _basin(w, h, d, u(0.04, 0.14))
    below = pick(
        [
            NOTHING,
            NOTHING,
            lathe([(0.13, -0.65), (0.08, -0.5), (0.1, 0)]),
            move(_chest(w + 0.2, 0.7, d, 1, 2, 0), y=h - 0.72),
        ]
    )
    return join(pick([basin, basin, pair(move(basin, w / 2))]), below, maybe(0.9, _tap(h, -0.45 * d)))


def sofa() -> Solid:
    w, d, h, foot, arm = u(1.4, 2.6), u(0.75, 1), u(0.28, 0.42), u(0, 0.12), u(0.1, 0.28)
    seats, back = randint(2, 3), u(0.7, 0.95)
    cushions = [box(0.96 * w / seats, 0.13, 0.75 * d, ((k + 0.5) / seats - 0.5) * w, h, 0.12 * d) for k in range(seats)]
    parts = [box(w, h - foot, d, y=foot), box(w, back - foot, u(0.15, 0.3), 0, foot, -0.4 * d), legs(w, foot, d, 0.06)]
    corner = maybe(
        0.2, box(0.8, h + 0.1, 1, w / 2 - 0.4, 0, d / 2 + 0.5), maybe(0.6, box(0.2, back, d + 1, w / 2, 0, 0.5))
    )
    plump = [ball(w / seats / 2, 0.25, 0.13, ((k + 0.5) / seats - 0.5) * w, back - 0.2, -0.2 * d) for k in range(seats)]
    return join(
        *parts,
        maybe(0.4, *plump),
        maybe(0.7, *cushions),
        maybe(0.85, pair(box(arm, u(0.48, 0.7), d, (w + arm) / 2, foot))),
        corner,
    )


def stairs() -> Solid:
    count, w, rise, run = randint(4, 16), u(0.8, 1.6), u(0.16, 0.21), u(0.22, 0.3)
    solid, thickness = u(0, 1) < 0.35, pick([0.04, rise])
    steps = [
        box(w, (k + 1) * rise, run, z=-k * run) if solid else box(w, thickness, run, 0, k * rise, -k * run)
        for k in range(count)
    ]
    posts = [box(0.03, 0.9, 0.03, w / 2, k * rise, -k * run) for k in range(count)]
    rail = maybe(0.4, pair(join(*posts, rod((w / 2, 0.9, 0), (w / 2, 0.9 + count * rise, -count * run), 0.03))))
    tread = join(box(0.9, 0.04, 0.3, 0.45), maybe(0.6, box(0.03, 0.9, 0.03, 0.9)))
    spiral = [move(turn(tread, "y", 0.42 * k), y=k * rise) for k in range(count + 6)]
    return join(*spiral, box(0.1, (count + 6) * rise, 0.1)) if u(0, 1) < 0.2 else join(*steps, rail)


def stool() -> Solid:
    r, h, t = u(0.15, 0.21), u(0.4, 0.85), u(0.012, 0.025)
    seat = lathe([(r, h), (r, h + u(0.03, 0.08))], pick([4, 14, 14]), caps=True)
    splayed = join(
        around(rod((u(1, 1.4) * r, 0, 0), (0.7 * r, h, 0), t), randint(3, 4)),
        maybe(0.7, lathe([(r, 0.3 * h), (r, 0.3 * h + 0.04)])),
    )
    back = maybe(0.2, _back(1.8 * r, u(0.12, 0.3), 2 * t, h, -r))
    return join(seat, pick([splayed, _support(2 * r, h, 2 * r, 2 * t)]), back if h > 0.65 else NOTHING)


def table() -> Solid:
    w, h, t = u(0.8, 2.2), pick([u(0.35, 0.5), u(0.68, 0.8), u(0.68, 0.8)]), u(0.02, 0.07)
    if u(0, 1) < 0.2:
        r = u(0.4, 0.7)
        return join(lathe([(r, h), (r, h + t)], caps=True), _support(1.3 * r, h, 1.3 * r, u(0.04, 0.08)))
    d, inset = u(0.6, 1.1), u(0.75, 1)
    apron = maybe(0.4, box(inset * w, 0.08, inset * d, y=h - 0.08)[8:16])
    return join(box(w, t, d, y=h), _support(inset * w, h, inset * d, u(0.035, 0.1)), apron)


def tent() -> Solid:
    h, d, wall = u(0.9, 1.7), u(1, 1.6), pick([0, u(0.3, 0.9)])
    ridge = skin(
        np.array([[(-1, 0, z), (1, 0, z), (1, wall, z), (0, h, z), (-1, wall, z)] for z in (-d, d)]), caps=u(0, 1) < 0.7
    )
    dome = lathe(
        [(0, 0), *((np.cos(t), 0.8 * h * np.sin(t)) for t in np.linspace(0, np.pi / 2, 5))], pick([4, 6, 14])
    ) * [1, 1, d]
    marquee = join(lathe([(1, pick([0, 0.9])), (1, 1), (0, 1 + h / 2)], pick([4, 8])), legs(1.9, 1, 1.9, 0.04))
    return pick([ridge, dome, marquee])


def toilet() -> Solid:
    d, h = u(0.22, 0.3), u(0.36, 0.44)
    pan = lathe(
        [(0, 0), (u(0.55, 0.8), 0), (0.55, 0.4 * h), (0.95, 0.8 * h), (1, h), (0.75, h), (0.5, 0.6 * h), (0, 0.5 * h)]
    ) * [0.19, 1, d]
    lid = maybe(0.8, move(turn(ball(0.19, 0.015, 0.9 * d, z=0.9 * d), "x", pick([0, 0, -1.55])), 0, h + 0.02, -0.8 * d))
    tank = maybe(0.9, box(u(0.34, 0.5), u(0.3, 0.45), u(0.15, 0.22), 0, h, -d - 0.08))
    return join(pan, lid, tank, box(u(0.18, 0.3), h, 0.3, z=-d))


def tv_stand() -> Solid:
    w, h, d, foot = u(1, 2), u(0.35, 0.7), u(0.38, 0.55), pick([0, u(0.03, 0.12)])
    shelves = move(carcass(w, h, d, randint(1, 3), randint(1, 3), u(0.02, 0.04), u(0, 1) < 0.65), y=foot)
    return join(shelves, legs(w, foot, d, 0.05), maybe(0.5, pair(box(w / 3, h, 0.02, w / 3, foot, d / 2))))


def vase() -> Solid:
    belly, at, neck = u(0.12, 0.5), u(0.2, 0.7), u(0.15, 0.85)
    heights, radii = [0, at, u(at + 0.1, 0.95), 1], [u(0.3, 0.8), 1, neck, neck * u(0.9, 1.9)]
    if u(0, 1) < 0.25:  # an urn, on a foot
        heights, radii = [0, at / 3, *heights[1:]], [u(0.4, 0.7), u(0.15, 0.3), *radii[1:]]
    profile = belly * np.interp(np.linspace(0, 1, 17), heights, radii)
    for _ in range(randint(1, 3)):
        profile[1:-1] = (profile[:-2] + profile[1:-1] + profile[2:]) / 3
    return vessel(list(zip(profile, np.linspace(0, 1, 17), strict=True)), pick([4, 14, 14, 14, 14, 14, 14]))


def wardrobe() -> Solid:
    w = u(0.6, 1.9)
    return _chest(w, u(1.8, 2.3), u(0.42, 0.7), pick([1, 1, 2]), max(1, round(w / 0.5)), pick([0, 0.08]))


def game_console() -> Solid:
    t, d = u(0.22, 0.36), u(0.72, 0.92)
    case = lathe([(0.5, 0), (u(0.42, 0.5), 0.5), (0.5, 1)], 4, caps=True) * [t, 1, d]
    return turn(join(case, maybe(0.3, box(0.7 * t, 0.6, 0.7 * d, y=0.2))), "z", pick([0, 0, 0, 0, np.pi / 2]))


def trash_can() -> Solid:
    h = u(2, 3.5)
    return join(vessel([(u(0.7, 1), 0), (1, h)], pick([4, 14])), maybe(0.4, ball(1.05, 0.25, 1.05, y=h)))


def pillow() -> Solid:
    return turn(
        lathe([(0, -1), (0.6, -0.8), (1, 0), (0.6, 0.8), (0, 1)], 4) * [1, u(0.2, 0.4), u(0.6, 1)],
        "x",
        pick([0, u(0, 1.5)]),
    )
