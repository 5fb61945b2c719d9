"""The steps from a file or an array to what the model sees, and a record of what each did."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import UserError
from . import formats, orientation, twins, worker
from .orientation import Handling
from .sampling import GREY, ball_around, direction, own_axes, sample, upright
from .shapes import Shape
from .strays import spread, strays
from .support import support

SCANNED = 10_000  # points of a mesh that the clean-up looks at
MOST_WORKERS, BYTES_AT_ONCE = 8, 2**25  # of files, which can unpack to many times that

Source = Path | np.ndarray


@dataclass(frozen=True)
class Cloud:
    points: np.ndarray  # (count, 6) float32: xyz with y up, in the unit ball, then rgb in 0..1
    up: str  # the file's axis that is up, or nearest to up; "any" where the object has none
    unsure: bool  # whether that is a guess, and a close one
    reason: str  # what said so: "stated", "floor", "shots" or "shape"
    floor: bool  # whether it stood on one
    evidence: np.ndarray | None  # for each axis, where the shape said
    source_points: int  # points or vertices in the file
    dropped: int  # those of them that were not finite
    removed: int  # strays and floor; for a mesh, of SCANNED points on it
    debris: np.ndarray  # some of those, in the frame of `points`
    center: np.ndarray  # of the object's bounding box, in the file's coordinates
    size: np.ndarray  # of that box
    radius: float  # in the file's unit, of the ball that became the unit ball
    signature: np.ndarray | None  # see twins.py


def signatures_of(clouds: Iterable[Cloud]) -> np.ndarray:
    """A row for each of the clouds, which were prepared with `signed`."""
    return np.stack([np.asarray(cloud.signature) for cloud in clouds])


def load_cloud(path: Path, count: int, up: str | None = None) -> Cloud:
    """A cloud or a mesh as `count` points: cleaned, with y up, in the unit ball."""
    return prepare(Path(path), count, Handling(up))


def prepare(source: Source, count: int, handling: Handling, signed: bool = False, apart: bool = False) -> Cloud:
    """A file is dealt with in another process, and an array too if `apart`."""
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    steps = partial(_prepare, suffix=suffix, count=count, handling=handling, signed=signed)
    if isinstance(source, Path):
        return formats.read(source, steps)
    shape = formats.from_array(source)
    return (worker.call(steps, shape) if apart else None) or steps(shape)


def prepare_all(
    sources: Sequence[Source], count: int, handling: Handling, signed: bool = False
) -> Iterator[Cloud | UserError]:
    """Each one's cloud or fault, in order. Several are at work at once, unless they are few or might fill memory."""

    def attempt(source: Source) -> Cloud | UserError:
        try:
            return prepare(source, count, handling, signed, apart=workers > 1)
        except UserError as error:
            return error

    sizes = [each.nbytes if isinstance(each, np.ndarray) else _size(each) for each in sources]
    workers = min(MOST_WORKERS, os.cpu_count() or 1, len(sources) // 16, BYTES_AT_ONCE // max([1, *sizes]))
    with ThreadPoolExecutor(max(1, workers)) as threads:
        yield from threads.map(attempt, sources)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # the reader will say what is wrong
        return 0


def _prepare(shape: Shape, suffix: str, count: int, handling: Handling, signed: bool) -> Cloud:
    finite = (np.abs(shape.points) < 1e38).all(axis=1)  # the largest float32 also stands for "no reading"
    if not finite.any():
        raise UserError("every point is NaN or infinite")
    rows = np.flatnonzero(finite) if shape.faces is None else shape.faces[finite[shape.faces].all(axis=1)]
    xyz = shape.points[rows]
    rgb = np.broadcast_to(np.float32(GREY), xyz.shape) if shape.colors is None else shape.colors[rows]

    learned = handling.axes.get(orientation.ANY)
    stated = handling.up or (None if learned else shape.up)
    learned = learned or handling.axes.get(suffix)
    expected = (stated or learned) if handling.floors else None
    debris, normal = np.empty((0, 3)), None
    free = stated == "any"
    frame = own_axes(xyz) if free else np.eye(3)  # so that the grids turn with the object
    if not handling.raw:
        hints = (None, None) if free else (stated, expected)
        xyz, rgb, debris, normal = _cleaned(xyz @ frame, rgb, max(count, SCANNED), *hints)
        xyz, debris = xyz @ frame.T, debris @ frame.T

    evidence, level = None, np.eye(3)
    if stated or (handling.raw and not learned):
        up, reason = stated or orientation.USUAL.get(suffix, "y"), "stated"
    elif normal is not None:
        (up, level), reason = orientation.levelling(normal), "floor"
    elif learned:
        up, reason = learned, "shots"
    else:
        evidence = orientation.evidence(sample(xyz, rgb, 1024)[:, :3])
        up, reason = orientation.likeliest([evidence], suffix), "shape"

    turn = level if free else upright(level, up)
    points = sample(xyz @ frame @ turn, rgb, count)
    points[:, :3] = points[:, :3] @ frame.T
    center, radius = ball_around(points[:, :3])
    points[:, :3] = (points[:, :3] - center) / radius
    low, high = xyz.reshape(-1, 3).min(0), xyz.reshape(-1, 3).max(0)
    return Cloud(
        points.astype(np.float32),
        up,
        evidence is not None and orientation.is_unsure(evidence, suffix),
        reason,
        normal is not None,
        evidence,
        source_points=len(finite),
        dropped=int((~finite).sum()),
        removed=len(debris),
        debris=((spread(debris, 1024) @ turn - center) / radius).astype(np.float32),
        center=(low + high) / 2,
        size=high - low,
        radius=radius.item(),
        signature=twins.signature(shape, finite) if signed else None,
    )


def _cleaned(
    xyz: np.ndarray, rgb: np.ndarray, count: int, up: str | None, expected: str | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The object's xyz and rgb, the points that went, and the floor's normal. A mesh that loses any becomes a cloud.

    `expected` is the axis near which a floor is likely.
    """
    points, colors = (xyz, rgb) if xyz.ndim == 2 else np.hsplit(sample(xyz, rgb, count), 2)
    kept, normal = ~strays(points), None
    floor = support(points[kept], direction(up) if up else None)
    if floor := floor or (support(points[kept], direction(expected), expected=True) if expected else None):
        kept[kept], normal = ~floor[0], floor[1]
        kept[kept] = ~strays(points[kept])
    if kept.all():
        return xyz, rgb, points[:0], None
    return points[kept], colors[kept], points[~kept], normal
