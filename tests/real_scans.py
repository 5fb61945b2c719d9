"""Few-shot accuracy on folders of real scans, beside a random forest: `python -m tests.real_scans DIR...`.

It needs scikit-learn.
"""

from pathlib import Path
from statistics import mean, pstdev

import numpy as np
import tyro

import refine3d
from refine3d.harness.data.task import Task

METHODS = {
    "paper": (refine3d.Config, {}),
    "plus": (refine3d.Plus, {}),
    "plus --use-size": (refine3d.Plus, {"use_size": True}),
    "the head, no tuning": (refine3d.Plus, {"epochs": 0, "head": 100.0}),
}


def geometry(part):
    """Of each cleaned, upright cloud: real height and radius, linearity, planarity, scatter and mean level."""
    clouds, sizes = (each.numpy() for each in part.objects("cpu")[:2])
    least, middle, most = np.linalg.eigvalsh([np.cov(cloud[:, :3].T) for cloud in clouds]).T
    level = -clouds[..., 1].min(1) / np.ptp(clouds[..., 1], axis=1)
    return np.column_stack([sizes, 1 - middle / most, (middle - least) / most, least / most, level])


def forest(config):
    from sklearn.ensemble import RandomForestClassifier

    task = Task(config)
    fitted = RandomForestClassifier(300, random_state=config.seed).fit(geometry(task.shots), task.shots.labels)
    return 100 * fitted.score(geometry(task.parts[0]), task.parts[0].labels)


def main(folders: list[Path], /, shots: int = 8, backbone: str = "small", out: Path = Path("runs")):
    """Seeds 1 to 3. Every method gets the same shots."""
    for folder in folders:
        common = [
            {"data": str(folder), "shots": shots, "backbone": backbone, "seed": seed, "out_root": out}
            for seed in (1, 2, 3)
        ]
        scores = {"random forest": [forest(refine3d.Plus(**each)) for each in common]}
        for name, (kind, settings) in METHODS.items():
            runs = [refine3d.train(kind(**each, **settings)) for each in common]
            scores[name] = [run["accuracy"]["all"] for run in runs]
            scores.setdefault("zero-shot", [run["zero_shot"]["all"] for run in runs])
        for name, values in scores.items():
            print(f"{folder.name:12}{name:22}{mean(values):6.1f} ± {pstdev(values):.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
