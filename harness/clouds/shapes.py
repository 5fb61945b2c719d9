"""What every reader returns, the size limit, and the rules that find coordinates and colours among columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UserError

MAX_POINTS = 10_000_000
MAX_BYTES = 2_000_000_000
COLOR_NAMES = [("red", "green", "blue"), ("r", "g", "b"), ("diffuse_red", "diffuse_green", "diffuse_blue")]


@dataclass(frozen=True)
class Shape:
    points: np.ndarray  # (N, 3) float64, as the file has them; NaN in a row that is to be left out
    colors: np.ndarray | None = None  # (N, 3) in 0..1
    faces: np.ndarray | None = None  # (F, 3) indices of points
    up: str | None = None  # only where the file or its format says so
    turned: str | None = None  # the axis that the file declares, where its reader has already turned that to y

    def __post_init__(self) -> None:
        check_size(len(self.points))
        if not len(self.points):
            raise UserError("it has no points")
        if self.faces is not None and not 0 <= self.faces.min() <= self.faces.max() < len(self.points):
            raise UserError("a face refers to a vertex that is not in the file")
        _check_units(self.points)


def check_size(points: int = 0, size: int = 0) -> None:
    """Refuse a count of points or faces, or a size in bytes, that is over the limit. Call it before reading them."""
    if points > MAX_POINTS or size > MAX_BYTES:
        found = f"{points:,} points or faces" if points > MAX_POINTS else f"{size:,} bytes"
        raise UserError(f"{found} is over the limit of {MAX_POINTS:,} points and {MAX_BYTES / 1e9:g} GB; thin it first")


def check_complete(found: int, promised: int, what: str = "points") -> None:
    if found < promised:
        raise UserError(f"it is truncated: it has {found:,} of the {promised:,} {what} that it declares")


def _check_units(points: np.ndarray) -> None:
    """Degrees under a height in metres make a needle of any shape. A real one is thicker, or nearer to the origin."""
    sample = points[:: len(points) // 1000 + 1]
    sample = np.sort(sample[(np.abs(sample) < 1e38).all(axis=1)], axis=0)
    low, high = sample[[len(sample) // 20, ~(len(sample) // 20)]] if len(sample) else np.zeros((2, 3))
    width, height, place = (high - low)[:2].max(), (high - low)[2], np.abs(high[:2])
    if 0 < width < min(1, height / 500, height * place.max() / 20_000) and place.min() <= 90 and place.max() <= 360:
        raise UserError("its x and y seem to be in degrees; reproject it to metres, or move a real needle to 0, 0")


def unit_colors(rgb: np.ndarray) -> np.ndarray | None:
    """Colours in 0..1, from fractions, 8 bits or 16 bits. Scanners fill unused colour fields with zeros."""
    rgb = np.nan_to_num(np.asarray(rgb, np.float32)[:, :3], posinf=0).clip(0)
    top = rgb.max(initial=0)
    return np.minimum(rgb / (1 if top < 2 else 255 if top < 256 else 65535), 1) if top else None


def from_fields(fields: Any, up: str | None = None) -> Shape:
    """A shape from named columns: a dict or a structured array."""
    columns = {name.lower(): fields[name] for name in (fields if isinstance(fields, dict) else fields.dtype.names)}
    if not columns.keys() >= set("xyz"):
        raise UserError(f"it has no x, y and z fields, only {', '.join(columns) or 'none'}")
    points = np.stack([columns[axis] for axis in "xyz"], axis=1, dtype=np.float64)
    for channels in COLOR_NAMES:
        if columns.keys() >= set(channels):
            return Shape(points, unit_colors(np.stack([columns[name] for name in channels], axis=1)), up=up)
    return Shape(points, up=up)


def from_columns(table: np.ndarray, color_columns: tuple[int, ...] = (3, 4, 6)) -> Shape:
    """A shape from unnamed columns: a row number perhaps, then xyz, then the first three that look like a colour."""
    table = np.array(table, np.float64)
    sample = table[np.isfinite(table[:, :3]).all(axis=1)][:: len(table) // 100_000 + 1]
    if table.shape[1] > 3 and len(sample) > 8 and _starts_with_index(table[np.isfinite(table[:, :4]).all(axis=1), :4]):
        table, sample = table[:, 1:], sample[:, 1:]
    if table.shape[1] > 3 and len(sample) > 8 and _starts_with_label_or_time(sample):
        raise UserError("a first column may be x or a label, id or time; name the columns, or keep only x, y, z")
    for start in color_columns:
        rgb = sample[:, start : start + 3]
        if rgb.shape[1] == 3 and _are_levels(rgb) and not _are_normals(rgb):
            return Shape(table[:, :3], unit_colors(table[:, start : start + 3]))
    return Shape(table[:, :3])


def _starts_with_index(table: np.ndarray) -> bool:
    """Whether the first column numbers the rows. Whole numbers alone do not show it: x may be in millimetres."""
    if len(table) < 2 or (table[:, 0] % 1).any():
        return False
    steps = np.diff(np.sort(table[:, 0]))
    return bool(steps.min() > 0 and (np.median(steps) == 1 or (table[:, 1:] % 1).any(axis=0).all()))


def _starts_with_label_or_time(table: np.ndarray) -> bool:
    """A label has few whole values, beside three later columns. A time rises, but so does x in a sorted cloud."""
    distinct = [len(np.unique(column)) for column in table.T[:7]]
    variety = np.where((table[:, :7] % 1 > 0).any(axis=0), np.inf, distinct)
    threes = [table[:, i : i + 3] for i in range(3, len(variety) - 2)]
    extras = any(map(_are_levels, threes)) or any(map(_are_normals, threes))  # which follow x, y and z
    label = any(4 * min(variety[:3][:x]) < min(variety[x : x + 3]) for x in range(1, 2 if extras else len(variety) - 2))
    steps = np.diff(table[:, 0])
    is_grid = distinct[0] * distinct[1] <= 2 * len(table)
    could_be_x = is_grid or _are_levels(table[:, 3]) or _are_normals(table[:, 3:6])
    time = steps.min() >= 0 and (steps.max() < 4 * steps.min() or not could_be_x)
    return bool(label or time or table[:, 0].min() > 1e9 > table[:, 1].max() * 100)  # or seconds since 1970


def _are_levels(values: np.ndarray) -> bool:
    """Bytes or fractions, as colours and intensities are."""
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() >= 0 and values.max() <= (1 if (values % 1).any() else 255))


def _are_normals(values: np.ndarray) -> bool:
    return not (np.abs(np.linalg.norm(values, axis=1) - 1) > 0.01).any()
