"""A file's points or mesh, as the file has them. Each library is imported only when its format is read."""

from pathlib import Path

from ..errors import UserError
from . import arrays, meshes, ply, scans, scenes, text, worker
from .arrays import from_array as from_array
from .shapes import Shape, check_size, check_units

READERS = {
    ".ply": ply.read_ply,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
    **dict.fromkeys([".glb", ".gltf"], scenes.read_gltf),
    **dict.fromkeys([".dae", ".fbx"], scenes.read_with_assimp),
    ".pcd": scans.read_pcd,
    **dict.fromkeys([".las", ".laz"], scans.read_las),
    ".e57": scans.read_e57,
    ".bin": scans.read_bin,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys([".h5", ".hdf5"], arrays.read_hdf5),
    **dict.fromkeys([".xyz", ".xyzn", ".xyzrgb", ".pts", ".txt", ".csv", ".tsv", ".asc"], text.read_table),
}
SUFFIXES = frozenset(READERS)


def read(path: Path) -> Shape:
    """Read the format that the suffix names. Whatever is wrong, a crash included, is a UserError naming the file."""
    answer = worker.call(_shape_or_fault, Path(path).absolute()) or "its reader crashed; export it again"
    if isinstance(answer, str):
        raise UserError(f"{path}: {' '.join(answer.split())}")
    return answer


def _shape_or_fault(path: Path) -> Shape | str:
    suffix = path.suffix.lower()
    try:
        size = path.stat().st_size
        if not (size and path.is_file()):
            return "the file is empty" if path.is_file() else "it is not a file"
        if suffix not in READERS:
            return f"unknown format; the known ones are {' '.join(READERS)}"
        check_size(size=size)
        shape = READERS[suffix](path)
        check_units(shape.points)
        return shape
    except UserError as error:
        return str(error)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        return str(error.strerror)
    except ModuleNotFoundError as error:
        return f"reading it needs {error.name}; install it with `pip install {error.name}`"
    except BaseException as error:  # each library has its own ways to fail, and a Rust panic is no Exception
        return f"it is truncated, damaged or not a {suffix} file ({str(error)[:200] or type(error).__name__})"
