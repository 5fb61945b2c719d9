"""`plus` on folders of shapes, beside what a user might write instead: `python -m tests.real_scans DIR...`.

It needs scikit-learn, and for dino also transformers and a download of 90 MB.
"""

import tempfile
import time
from pathlib import Path
from statistics import mean, pstdev

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

import refine3d
from refine3d.harness.data.task import Task
from refine3d.harness.recipes import RECIPES
from refine3d.kernels import onednn


def descriptors(cloud):
    """Classical ones, which ignore pose: eigenvalues, and histograms of distances, flatness and normals' angles."""
    xyz = cloud[:, :3].numpy().astype(float)
    variances, axes = np.linalg.eigh(np.cov(xyz.T))
    around = xyz[KDTree(xyz).query(xyz[::4], 16)[1]]
    around -= around.mean(1, keepdims=True)
    local, frames = np.linalg.eigh(around.mT @ around)
    flatness, slants = 3 * local[:, 0] / (local.sum(1) + 1e-12), np.abs(frames[:, :, 0] @ axes).T
    spreads = pdist(xyz[::4]) / 2, np.linalg.norm(xyz, axis=1), flatness, *slants
    return np.concatenate([variances / variances.sum(), *(np.histogram(each, 12, (0, 1))[0] for each in spreads)])


def forest(task):
    from sklearn.ensemble import RandomForestClassifier

    shots, tested = ([descriptors(cloud) for cloud in part.clouds] for part in (task.shots, task.parts[0]))
    fitted = RandomForestClassifier(300, random_state=task.config.seed).fit(shots, task.shots.labels)
    return 100 * fitted.score(tested, task.parts[0].labels)


def depth_pictures(clouds, size=112):
    """From four sides and a little above. -> (B * 4, 3, size, size)"""
    turns = Rotation.from_euler("yx", [(30 + 90 * side, 25) for side in range(4)], degrees=True).as_matrix()
    x, y, z = (clouds[:, None, :, :3] @ torch.tensor(turns).float().mT).flatten(0, 1).unbind(2)
    column, row = (((1 + 0.95 * each) * size / 2).long() for each in (x, -y))
    depth = torch.zeros(len(z), size * size).scatter_reduce(1, row * size + column, (z + 1.5) / 2.5, "amax")
    return (4 * F.max_pool2d(depth.view(-1, 1, size, size), 5, 1, 2) - 2).expand(-1, 3, -1, -1)


@torch.no_grad()
def dino(task):
    """DINOv2-small on depth pictures, in bf16 where that is quicker, and logistic regression on its class token."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", dtype="bfloat16" if onednn.has_bf16() else "float32")

    def features(part):
        each = [model(depth_pictures(some).to(model.dtype)).pooler_output for some in part.clouds.split(8)]
        return torch.cat(each).float().unflatten(0, (-1, 4)).mean(1).numpy()

    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    head.fit(features(task.shots), task.shots.labels)
    return 100 * head.score(features(task.parts[0]), task.parts[0].labels)


def turned_copy(folder, target):
    """Each .npy file at an angle of its own."""
    for seed, file in enumerate(sorted(folder.rglob("*.npy"))):
        (path := target / folder.name / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, Rotation.random(rng=seed).apply(np.load(file)[:, :3].astype(float)))
    return target / folder.name


def main(
    folders: list[Path],
    /,
    methods: tuple[str, ...] = ("forest", "probe", "plus"),
    turned: bool = False,
    seeds: tuple[int, ...] = (1, 2, 3),
):
    """`small` and 8 shots. Each method gets the same ones. A method is forest, dino or a recipe.

    A recipe's time is all of `train`. The others are handed the cleaned, upright clouds for nothing.
    """
    with tempfile.TemporaryDirectory() as scratch:
        for folder in [turned_copy(each, Path(scratch)) for each in folders] if turned else folders:
            scores, seconds = {name: [] for name in methods}, {name: [] for name in methods}
            for seed in seeds:
                settings = {"data": folder, "shots": 8, "backbone": "small", "seed": seed, "out_root": scratch}
                task = Task(refine3d.Config(**settings | {"data": str(folder)}), training=True)
                for name in methods:
                    start = time.perf_counter()
                    if name in RECIPES:
                        scores[name].append(refine3d.train(RECIPES[name](**settings))["accuracy"]["all"])
                    else:
                        scores[name].append({"forest": forest, "dino": dino}[name](task))
                    seconds[name].append(time.perf_counter() - start)
            for name, values in scores.items():
                line = f"{mean(values):6.1f} ± {pstdev(values):3.1f}{np.median(seconds[name]):7.1f} s"
                print(f"{folder.name:16}{name:10}{line}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
