"""A run of format 1, as format 2 would have recorded it. Its folder is never rewritten."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Without --up, format 1 took z as up in these formats and y in all others.
Z_UP = {".off", ".stl", ".las", ".laz", ".bin"}
Y_UP = {".ply", ".obj", ".glb", ".pcd", ".npy", ".npz", ".h5", ".hdf5", ".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc"}


def migrated(results: dict[str, Any]) -> dict[str, Any]:
    """Its shots were not cleaned, so if they were a user's files, later files are not either."""
    if "shots" not in results:
        return results
    own = results["prompt_list"] is None
    axes = dict.fromkeys(Y_UP, "y") | dict.fromkeys(Z_UP, "z") | {"": "y"}
    used = {axes.get(Path(file).suffix.lower()) for file in results["shots"]["ids"]}
    if own and len(used) == 1:
        axes = {"*": used.pop() or "y"}
    handling = {"up": results["config"]["up"], "raw": own, "axes": axes}
    return results | {"config": results["config"] | {"raw": own}, "handling": handling, "sized": False}


def head(extras: dict[str, Tensor]) -> dict[str, Tensor]:
    """It was fitted to the first classes, with their trust already in its weights, and always took every view."""
    if not extras:
        return extras
    count = len(extras["head"])
    return extras | {"head.trust": torch.ones(count), "head.classes": torch.arange(count), "head.sure": torch.zeros(())}
