"""A file's points or mesh, as the file has them. Each library is imported only when its format is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UserError
from . import arrays, meshes, ply, scans, scenes, text, worker
from .arrays import from_array as from_array
from .shapes import Shape, check_size

READERS = {
    ".ply": ply.read_ply,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
    **dict.fromkeys([".glb", ".gltf"], scenes.read_gltf),
    **dict.fromkeys([".dae", ".fbx"], scenes.read_dae_or_fbx),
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


def read(path: Path, then: Callable[[Shape], Any] | None = None) -> Any:
    """The Shape in the format that the suffix names, or what `then` makes of it without sending it between processes.

    Whatever is wrong, a crash included, is a UserError naming the file.
    """
    try:
        if answer := worker.call(_read, Path(path).absolute(), then):
            return answer
        raise UserError("its reader crashed; export it again")
    except UserError as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None


def _read(path: Path, then: Callable[[Shape], Any] | None) -> Any:
    suffix = path.suffix.lower()
    try:
        size = path.stat().st_size
        if not (size and path.is_file()):
            raise UserError("the file is empty" if path.is_file() else "it is not a file")
        if suffix not in READERS:
            raise UserError(f"unknown format; the known ones are {' '.join(READERS)}")
        check_size(size=size)
        shape = READERS[suffix](path)
    except UserError:
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise UserError(error.strerror) from None
    except ModuleNotFoundError as error:
        raise UserError(f"reading it needs {error.name}; install it with `pip install {error.name}`") from None
    except BaseException as error:  # each library has its own ways to fail, and a Rust panic is no Exception
        cause = str(error)[:200] or type(error).__name__
        raise UserError(f"it is not a whole {suffix} file of a supported kind ({cause}); export it anew") from None
    return then(shape) if then else shape
