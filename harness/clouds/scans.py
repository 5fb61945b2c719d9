"""What scanners and robots write: PCD, LAS, E57 and the bare rows of driving data sets."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import UserError
from .shapes import Shape, check_complete, check_size, from_fields, unit_colors


def read_pcd(path: Path) -> Shape:
    from pypcd4 import MetaData, PointCloud

    with path.open("rb") as file:
        entries = {words[0]: words[1:] for words in read_header(file, "DATA") if words[0] != "VERSION"}
        counts = entries.setdefault("COUNT", ["1"] * len(entries["FIELDS"]))
        for key in "FIELDS", "SIZE", "TYPE", "COUNT":  # pypcd4 rejects padding of no length
            entries[key] = [word for word, count in zip(entries[key], counts, strict=True) if int(count)]
        header = MetaData.parse_header([" ".join([key, *words]) for key, words in entries.items()])
        dtype = header.build_dtype()
        check_size(header.points, header.points * dtype.itemsize)
        if header.data in ("ascii", "binary"):
            records = read_records(file, dtype, header.points, text=header.data == "ascii")
        else:
            whole: Any = io.BytesIO(header.compose_header().encode() + file.read())
            records = PointCloud.from_fileobj(whole).pc_data
    shape = from_fields(records)
    for name in {"rgb", "rgba"}.intersection(dtype.names or ()):  # four bytes in one field, whatever type it claims
        bgra = records[name].astype(dtype[name]).view(np.uint8).reshape(len(records), -1)
        shape = replace(shape, colors=unit_colors(bgra[:, 2::-1]))
    return shape


def read_header(file: BinaryIO, last_word: str) -> list[list[str]]:
    """The words on each line that opens a PCD or PLY file. The file is left at the first record."""
    lines = []
    while file.tell() < 65536 and (line := file.readline(65536)):
        lines.append(line.decode("utf-8-sig", errors="replace").split())
        if last_word in lines[-1][:1]:
            return list(filter(None, lines))
    raise UserError(f"it is truncated or of another format: its header has no {last_word} line")


def read_records(file: BinaryIO, dtype: np.dtype, count: int, text: bool) -> np.ndarray:
    """The `count` records that follow a header. Text keeps all its digits, whatever type the header declares."""
    wide = [(name, np.float64) for name in dtype.names or ()]
    records = np.loadtxt(file, wide, max_rows=count, ndmin=1) if text else np.fromfile(file, dtype, count)
    check_complete(len(records), count)
    return records


def read_las(path: Path) -> Shape:
    import laspy

    records = int(np.fromfile(path, "<u4", count=1, offset=100).sum())
    check_complete(path.stat().st_size, 54 * records, "bytes")  # or laspy would loop over them for minutes
    with laspy.open(path, read_evlrs=False) as file:
        count = file.header.point_count
        check_size(count, count * file.header.point_format.size)
        if any(record.record_data[0] == 1 for record in file.header.vlrs.get("LasZipVlr")):
            raise UserError("its early LASzip compression is not supported; convert it with laszip or PDAL")
        points = file.read_points(count)
    check_complete(len(points), count)
    colors = {"red", "green", "blue"}.intersection(points.point_format.dimension_names)
    return from_fields({name: np.asarray(points[name]) for name in (*"xyz", *colors)}, up="z")


def read_e57(path: Path) -> Shape:
    from pye57 import e57, libe57

    colors = ["colorRed", "colorGreen", "colorBlue"]
    e57.SUPPORTED_POINT_FIELDS.update(dict.fromkeys(colors, "d"))  # or 16 bits would not fit
    libe57.ImageFile(str(path), "r").close()  # E57 hides why a file does not open
    with e57.E57(str(path)) as file:
        counts = [file.get_header(index).point_count for index in range(file.scan_count)]
        check_size(sum(counts))
        scans = [file.read_scan(i, colors=True, ignore_missing_fields=True) for i, n in enumerate(counts) if n]
    names = dict(zip(["cartesianX", "cartesianY", "cartesianZ", *colors], "xyzrgb", strict=True))
    invalid = sum(counts) - sum(len(scan["cartesianX"]) for scan in scans)
    shared = [key for key in names if all(key in scan for scan in scans)]
    columns = {names[key]: np.concatenate([*(scan[key] for scan in scans), [np.nan] * invalid]) for key in shared}
    return from_fields(columns, up="z")


def read_bin(path: Path) -> Shape:
    """Bare float32 rows. With no header to trust, the values must bear out the width."""
    values = np.memmap(path, "<f4", "r")
    if float(values[0]) * 11 == len(values) - 1:  # ScanObjectNN: a count, then xyz, normal, rgb and two labels
        table = np.array(values[1:].reshape(-1, 11), np.float64)
        return Shape(table[:, :3], unit_colors(table[:, 6:]), up="y")
    width = 5 if path.name.lower().endswith(".pcd.bin") else 4  # nuScenes adds the laser's ring
    check_size(len(values) // width)
    head = values[:100_000].clip(-1e6, 1e6)
    # Columns are narrowest when the rows are cut at their true width. The margin allows for chance.
    spreads = {n: np.nanstd(head[: len(head) // n * n].reshape(-1, n), axis=0).mean() for n in range(3, 13)}
    other_width = min(spreads.values()) < (0.97 - (width / len(head)) ** 0.5) * spreads[width]
    other_type = (np.abs(head) == 1e6).mean() > 0.05  # the low half of a float64 is any number at all
    if len(values) % width or (values[3::width] < 0).any() or other_width or other_type:
        raise UserError(f"it is not rows of {width} float32 that start x, y, z, intensity; save the points as .npy")
    return Shape(np.array(values.reshape(-1, width)[:, :3], np.float64), up="z")
