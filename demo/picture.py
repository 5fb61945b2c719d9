"""Draws the README's picture of the method from a demo scan: `python -m refine3d.demo.picture RUN`."""

from pathlib import Path

import torch
import tyro

import refine3d

from ..harness.data.task import Task
from ..harness.runs import plots
from ..kernels.fps import farthest_points
from ..kernels.knn import nearest
from ..renders.library import renders_of


def draw(run: Path, /, index: int = 102, out: Path = Path("docs/method.png")) -> None:
    """One test scan of the demo, as a run that was tuned on the demo sees it."""
    model, config = refine3d.load(run, device="cpu"), refine3d.Config(data="demo")
    part = Task(config, training=False).parts[0]
    cloud, z_text = part.clouds[index, None, :, :3], model.encode_classes(part.prompts)
    centers = cloud[:, farthest_points(cloud, model.backbone.shape["groups"])[0]]
    views = refine3d.make_views(cloud.expand(config.test_views, -1, -1), torch.arange(config.test_views), 0, config)
    chances = refine3d.classify(model.encoder, cloud, z_text, config).views[0]
    confidence, votes = chances.max(1)
    kept, winner = confidence.topk(config.top).indices, refine3d.decide(chances[None], config).argmax()

    with plots.canvas(out, 13, 3) as figure:
        mosaic = [["cloud", "patches", "1", "2", "render", "vote"], ["cloud", "patches", "3", "4", "render", "vote"]]
        axes = figure.subplot_mosaic(mosaic, width_ratios=[2, 2, 1, 1, 2, 2])  # type: ignore[arg-type]
        plots.scatter(axes["cloud"], cloud[0].numpy(), size=6)
        plots.scatter(axes["patches"], cloud[0].numpy(), nearest(centers, cloud, 1)[0, :, 0] % 10, 6, cmap="tab10")
        for k in range(1, 5):
            plots.scatter(axes[str(k)], views[k].numpy(), size=2)
        axes["render"].imshow(renders_of(list(cloud), 1)[0], cmap="gray", vmin=0, vmax=255)
        axes["render"].axis("off")
        names = [f"view {k}: {part.classes[vote]}" for k, vote in enumerate(votes)]
        plots.chances(axes["vote"], names, confidence.tolist(), torch.isin(torch.arange(len(votes)), kept).tolist())
        titles = {"cloud": "a cloud", "patches": "its patches", "render": "its render"}
        for name, title in (titles | {"vote": f"the surest {config.top} vote: {part.classes[winner]}"}).items():
            axes[name].set_title(title, size=12)
        axes["1"].set_title("its views", size=12, x=1)
        for panel in axes.values():
            panel.set_anchor("N")


if __name__ == "__main__":
    tyro.cli(draw)
