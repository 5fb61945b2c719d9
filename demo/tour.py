"""What `bash run_all.sh demo` prints: the paper's problem and its remedy, on the bundled scans."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from refine3d import Config

from ..harness import api
from ..harness.runs import Results, identity, plots
from ..harness.terminal import tell

OPENING = """`tiny` was pre-trained on clean shapes. Here it meets partial, noisy scans of ten kinds of object, and is
shown 16 labelled scans of each of the first five. Base is its accuracy on those five, which is what it learned. New is
its accuracy on the other five, which is what it kept. HM is their harmonic mean, which is high only if both are."""
ROWS = {
    "zero-shot": "The backbone as it was, which has only the classes' names to go by.",
    "every layer tuned": "No regulariser. Every weight is free to fit the shots, and so to forget.",
    "the paper's recipe": "Only the last block is tuned, on many views, towards sentences and renders.",
    "plus": "Ours. The shots describe their classes too, and the untuned encoder keeps its say on other names.",
}
PLAIN: dict[str, Any] = {"tune": "all", "views": 0, "alpha": 0, "prompts_per_class": 1, "test_views": 1}
WITHOUT: dict[str, dict[str, Any]] = {
    "augmented views": {"views": 0},
    "synonyms": {"prompts_per_class": 1},
    "renders": {"alpha": 0},
}
NOISE = 2  # points of HM, which are 3 scans in each half
NEXT = """Next, read refine3d.py from `tune` on. Or, after `source .venv/bin/activate`:
  refine3d train --data demo --tune late --views-once           tune two blocks; --help lists every setting
  refine3d train --data demo --backbone small                   a backbone that has seen such scans
  refine3d train --data my_scans --backbone small --out mine    your own scans, in a folder for each class"""


def tour(out: Path = Path("runs/demo")) -> None:
    """Train the demo's backbone in several ways, and compare them."""

    def train(kind: type[Config] = Config, **settings: Any) -> Results:
        return api.train(kind(data="demo", views_once=True, out_root=out, code=identity.hash_of_sources(), **settings))

    tell(textwrap.fill(OPENING, 100) + "\n")
    plain, paper, plus = train(**PLAIN), train(), train(api.Plus)
    without = {part: train(**settings)["accuracy"] for part, settings in WITHOUT.items()}
    without["the vote"] = paper["without_tta"]
    scores = dict(zip(ROWS, [paper["zero_shot"], plain["accuracy"], paper["accuracy"], plus["accuracy"]], strict=True))

    tell(f"\n{'':20}  base   new    HM")
    for name, score in scores.items():
        tell(f"{name:20}" + "".join(f"{value:6.0f}" for value in score.values()))
    tell("\n" + "\n".join(f"{name}: {sentence}" for name, sentence in ROWS.items()))
    gains = {part: paper["accuracy"]["hm"] - score["hm"] for part, score in without.items()}
    tell("\nWhat each part of the paper's recipe adds to HM: " + ", ".join(f"{p} {g:+.1f}" for p, g in gains.items()))
    if idle := [part for part, gain in gains.items() if gain < NOISE]:
        tell(f"A gain under {NOISE} is within the noise, so these do not help here: {', '.join(idle)}.")
    draw(scores, paper["loss_terms"], out / "demo.png")
    tell(f"\nThe picture is {out / 'demo.png'}. None of this reproduces the paper's numbers.\n\n{NEXT}")


def draw(scores: dict[str, dict[str, float]], losses: dict[str, list[float]], path: Path) -> None:
    with plots.canvas(path, 11, 3.6) as figure:
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        for shift, part, meaning in (-0.2, "base", "what it learned"), (0.2, "new", "what it kept"):
            heights = [score[part] for score in scores.values()]
            bars = left.bar(np.arange(len(scores)) + shift, heights, 0.4, label=f"{part}: {meaning}")
            left.bar_label(bars, fmt="%.0f")
        left.set_xticks(range(len(scores)), list(scores))
        left.set(ylabel="accuracy, %", ylim=(0, 120), yticks=range(0, 101, 20))
        left.legend(frameon=False, ncols=2, loc="upper left")
        plots.loss_curves(right, losses)
        right.set_title("the two terms of the paper's loss")


if __name__ == "__main__":
    tyro.cli(tour)
