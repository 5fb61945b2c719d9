"""Runs of formats 1 and 2, as format 3 would have recorded them. Their folders are never rewritten."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..recipes import Learned, Plus, Question, head, poses
from ..recipes.paper import under_both
from ..recipes.plus import reordered

# Without --up, format 1 took z as up in these formats and y in all others.
Z_UP = {".off", ".stl", ".las", ".laz", ".bin"}
Y_UP = {".ply", ".obj", ".glb", ".pcd", ".npy", ".npz", ".h5", ".hdf5", ".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc"}


def migrated(results: dict[str, Any]) -> dict[str, Any]:
    if "shots" not in results:
        return results
    if results["format"] == 1:
        results = _as_format_2(results)
    recipe = results["config"]["recipe"]
    rule = EarlierPlus.__name__ if recipe == "plus" else None
    return results | {"recipe": recipe, "rule": rule, "upright": True, "taught": list(results["prompts"])}


def _as_format_2(results: dict[str, Any]) -> dict[str, Any]:
    """Its shots were not cleaned, so if they were a user's files, later files are not either. It took every view."""
    own = results["prompt_list"] is None
    axes = dict.fromkeys(Y_UP, "y") | dict.fromkeys(Z_UP, "z") | {"": "y"}
    used = {axes.get(Path(file).suffix.lower()) for file in results["shots"]["ids"]}
    if own and len(used) == 1:
        axes = {"*": used.pop() or "y"}
    handling = {"up": results["config"]["up"], "raw": own, "axes": axes}
    return results | {"config": results["config"] | {"raw": own, "sure": 0}, "handling": handling}


class EarlierPlus(Plus):
    """Its head read only the tuned embedding, and the tuned encoder scored every name."""

    def look(self, learned: Learned, question: Question, k: int) -> tuple[Tensor, Tensor]:
        z, z_untuned = under_both(learned.encoder, question, poses.view(question.clouds, k, True, self))
        logits, tensors, count = z @ question.z_text.T / self.temperature, learned.tensors, len(learned.tensors["head"])
        # Format 1 fitted it to the first classes, with their trust already in its weights.
        mine = question.taught[:, None] == tensors.get("head.classes", torch.arange(count)).cpu()
        known, rows = mine.any(1), mine.nonzero()[:, 1]
        if not known.any():
            return logits, z_untuned
        likelihood = head.logits(z, tensors["head"][rows])
        if "head.size" in tensors and question.radii is not None:
            x, up, depth = question.clouds[..., :3].unbind(2)
            extents = torch.stack([up.amax(1) - up.amin(1), x.hypot(depth).amax(1)], dim=1).clamp(min=0.01)
            likelihood += head.logits((extents * question.radii[:, None]).log(), tensors["head.size"][rows])
        trust = tensors.get("head.trust", z.new_ones(count))[rows]
        ranks = logits[:, known] + trust * (likelihood - likelihood.amax(1, keepdim=True))
        return reordered(logits, known, ranks), z_untuned
