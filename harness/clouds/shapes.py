"""What every file reader returns, the size limit, and the rules that find coordinates and colours among columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import UserError

MAX_POINTS = 10_000_000
MAX_BYTES = 2_000_000_000
COLOR_NAMES = [("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue")]


@dataclass(frozen=True)
class Shape:
    points: np.ndarray  # (N, 3) float64, as the file has them
    colors: np.ndarray | None = None  # (N, 3) in 0..1
    faces: np.ndarray | None = None  # (F, 3) indices of points
    up: str | None = None  # the format's convention


def check_size(points: int = 0, size: int = 0) -> None:
    """Refuse a count of points or faces, or a size in bytes, that is over the limit. Call it before reading them."""
    if points > MAX_POINTS or size > MAX_BYTES:
        found = f"{points:,} points or faces" if points > MAX_POINTS else f"{size:,} bytes"
        raise UserError(f"{found} is over the limit of {MAX_POINTS:,} points and {MAX_BYTES / 1e9:g} GB; thin it first")


def check_complete(found: int, promised: int, what: str = "points") -> None:
    if found < promised:
        raise UserError(f"it is truncated: it has {found:,} of the {promised:,} {what} that it declares")


def unit_colors(rgb: np.ndarray) -> np.ndarray | None:
    """Colours in 0..1, from fractions, 8 bits or 16 bits. Scanners fill unused colour fields with zeros."""
    rgb = np.nan_to_num(np.asarray(rgb, np.float32)[:, :3], posinf=0).clip(0)
    top = rgb.max(initial=0)
    return np.minimum(rgb / (1 if top < 2 else 255 if top < 256 else 65535), 1) if top else None


def from_fields(fields: Mapping[str, np.ndarray] | np.ndarray) -> Shape:
    """A shape from named columns: a mapping or a structured array."""
    names = (fields.dtype.names or ()) if isinstance(fields, np.ndarray) else fields
    columns = {name.lower(): fields[name] for name in names}
    if not columns.keys() >= set("xyz"):
        raise UserError(f"it has no x, y and z fields, only {', '.join(columns) or 'none'}")
    points = np.stack([columns[axis] for axis in "xyz"], axis=1, dtype=np.float64)
    for channels in COLOR_NAMES:
        if columns.keys() >= set(channels):
            return Shape(points, unit_colors(np.stack([columns[name] for name in channels], axis=1)))
    return Shape(points)


def from_columns(table: np.ndarray, color_columns: tuple[int, ...] = (3, 4, 6)) -> Shape:
    """A shape from unnamed columns: a row number perhaps, then xyz, then the first three that look like a colour."""
    table = np.array(table, np.float64)
    if _starts_with_index(table):
        table = table[:, 1:]
    for start in color_columns:
        if table.shape[1] >= start + 3 and _is_color(table[:, start : start + 3]):
            return Shape(table[:, :3], unit_colors(table[:, start : start + 3]))
    return Shape(table[:, :3])


def _starts_with_index(table: np.ndarray) -> bool:
    """Whether the first column numbers the rows. Whole numbers alone do not show it: x may be in millimetres."""
    first = table[:, 0]
    if table.shape[1] < 4 or len(first) < 2 or (first != np.rint(first)).any():
        return False
    steps = np.diff(np.sort(first))
    unlike_the_rest = (table[:, 1:4] % 1 > 0).any(axis=0).all()
    if unlike_the_rest and steps.min() == 0:
        raise UserError("its first column, of whole numbers, may be x or a label; name the columns or remove the label")
    return bool(unlike_the_rest or steps.min() == np.median(steps) == 1)


def _is_color(values: np.ndarray) -> bool:
    """Bytes or fractions, but not normals, which have unit length."""
    values = values[:: len(values) // 100_000 + 1]
    values = values[np.isfinite(values).all(axis=1)]
    if not values.size or values.min() < 0 or values.max() > 255:
        return False
    if values.max() > 1:
        return bool((values == np.rint(values)).all())
    return not np.allclose(np.linalg.norm(values, axis=1), 1, atol=0.01)
