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
from .strays import distinct, is_modelled, spread, strays
from .support import MAX_TILT, is_base, support

SCANNED = 10_000  # points of a mesh that the clean-up looks at
MOST_WORKERS, BYTES_AT_ONCE = 8, 2**25  # of files, which can unpack to many times that

Source = Path | np.ndarray


@dataclass(frozen=True)
class Cloud:
    points: np.ndarray  # (count, 6) float32: xyz with y up, in the unit ball, then rgb in 0..1
    up: str  # the file's axis that is up, or nearest to up; "any" where the object has none
    unsure: bool  # whether that is a guess, and a close one
    reason: str  # what said so: "stated", "file", "shots", "habit" or "shape"; or "floor", where one levelled it
    floor: np.ndarray | None  # the normal of the one that it stood on
    evidence: np.ndarray | None  # for each axis, where the shape said
    declared: str | None  # the axis that the file names
    dropped: int  # points or vertices in the file that were not finite
    removed: int  # strays and floor; for a mesh, of SCANNED points on it
    debris: np.ndarray  # some of those, in the frame of `points`
    center: np.ndarray  # of the object's bounding box, in the file's coordinates
    size: np.ndarray  # of that box
    radius: float  # in the file's unit, of the ball that became the unit ball
    signature: np.ndarray | None  # see twins.py


def signatures_of(clouds: Iterable[Cloud]) -> np.ndarray:
    """A row for each of the clouds, which were prepared with `signed`."""
    return np.stack([np.asarray(cloud.signature) for cloud in clouds])


def suffix_of(source: Source) -> str:
    return source.suffix.lower() if isinstance(source, Path) else ""


def load_cloud(path: str | Path, count: int, up: str | None = None) -> Cloud:
    """A file as `count` points for the method on tensors: cleaned, with y up, in the unit ball."""
    return prepare(Path(path), count, Handling(up))


def prepare(source: Source, count: int, handling: Handling, signed: bool = False, apart: bool = False) -> Cloud:
    """`count` points, cleaned and upright. A file is dealt with in another process, and an array too if `apart`."""
    steps = partial(_prepare, suffix=suffix_of(source), count=count, handling=handling, signed=signed)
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

    sizes = [each.nbytes for each in sources if isinstance(each, np.ndarray)]
    sizes += [each.stat().st_size for each in sources if isinstance(each, Path) and each.is_file()]
    workers = min(MOST_WORKERS, os.process_cpu_count() or 1, len(sources) // 16, BYTES_AT_ONCE // max([1, *sizes]))
    with ThreadPoolExecutor(max(1, workers)) as threads:
        yield from threads.map(attempt, sources)


def _prepare(shape: Shape, suffix: str, count: int, handling: Handling, signed: bool) -> Cloud:
    finite = (np.abs(shape.points) < 1e38).all(axis=1)  # the largest float32 also stands for "no reading"
    if not finite.any():
        raise UserError("every point is NaN or infinite")
    rows = np.flatnonzero(finite) if shape.faces is None else shape.faces[finite[shape.faces].all(axis=1)]
    xyz = shape.points[rows]
    rgb = np.broadcast_to(np.float32(GREY), xyz.shape) if shape.colors is None else shape.colors[rows]
    if not np.diff(xyz.reshape(-1, 3), axis=0).any():
        raise UserError("it has no extent: all its points are in one place")

    up, reason = handling.axis_of(suffix, shape.up)
    up = "y" if shape.turned and up == shape.turned else up  # its reader has turned that very axis to y
    frame = own_axes(xyz) if up == "any" else np.eye(3)  # so that the grids turn with an object that has no up
    xyz, debris, floor, down = xyz @ frame, np.empty((0, 3)), None, None
    if not (handling.raw or (xyz.ndim == 3 and is_modelled(xyz))):
        points, colors = (xyz, rgb) if xyz.ndim == 2 else np.hsplit(sample(xyz, rgb, max(count, SCANNED)), 2)
        kept, floor, down = _cleaned(points, up, reason, handling)
        if not kept.all():  # a mesh that loses any becomes a cloud
            xyz, rgb, debris = points[kept], colors[kept], points[~kept]

    unsure, evidence = False, None
    if up == "any":
        turn = np.eye(3)
    elif floor is not None and handling.floor_says != "nothing":
        nearest, turn = orientation.levelling(floor)
        up, reason = up if up and handling.is_firm(reason) else nearest, "floor"
    else:
        if not up:
            evidence = orientation.evidence(_glimpse(xyz), down)
            up, unsure = orientation.likeliest(evidence, suffix)
            unsure |= down is not None
        turn = upright(np.eye(3), up)

    points = sample(xyz @ turn, rgb, count)
    center, radius = ball_around(points[:, :3])
    points[:, :3] = (points[:, :3] - center) / radius @ frame.T
    corners = frame @ xyz.reshape(-1, 3).T
    low, high = corners.min(1), corners.max(1)
    return Cloud(
        points.astype(np.float32),
        up,
        unsure,
        reason,
        None if floor is None else frame @ floor,
        evidence,
        shape.up,
        dropped=int((~finite).sum()),
        removed=len(debris),
        debris=((spread(debris, 1024) @ turn - center) / radius @ frame.T).astype(np.float32),
        center=(low + high) / 2,
        size=high - low,
        radius=radius.item(),
        signature=twins.signature(shape, finite) if signed else None,
    )


def _cleaned(
    points: np.ndarray, up: str | None, reason: str, handling: Handling
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Which points are the object, the normal of its floor, and the way down by a sheet of its own."""
    kept = ~strays(points)
    if up and handling.floors is False:
        return kept, None, None
    axis = direction(up) if up and up != "any" else None
    found = support(points[kept], axis if handling.is_firm(reason) else None)
    if not found and handling.floors and axis is not None:
        found = support(points[kept], axis, expected=True)
    if not found:
        return kept, None, None

    rest, normal = kept.copy(), found[1]
    rest[kept] = ~found[0]
    rest[rest] = ~strays(points[rest])
    trusted = axis is not None and (handling.floors is None or axis @ normal > MAX_TILT)
    if not (trusted or orientation.stands_on(_glimpse(points[rest]), normal, prior=up != "any")):
        return kept, None, normal
    if not handling.floors and handling.floor_says == "tilt" and is_base(points[kept], *found):
        return kept, None, -normal
    return kept if handling.floors is False else rest, normal, None


def _glimpse(xyz: np.ndarray) -> np.ndarray:
    """Enough points for the compass."""
    return spread(distinct(xyz)[0], 1024) if xyz.ndim == 2 else sample(xyz, xyz, 1024)[:, :3]
