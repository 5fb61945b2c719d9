"""The manual's Python examples, run as they stand."""

import ast
import re
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
import trimesh

import refine3d
from refine3d.harness.data.benchmarks import BENCHMARKS
from tests.commands import ROOT
from tests.stand_in_model import sphere
from tests.test_folders import make


@pytest.fixture
def example(cli, capsys):
    """Runs the first example below a heading, in an empty folder. Gives the lines that it prints."""

    def run(page, heading, **names):
        text = (ROOT / page).read_text(encoding="utf-8").partition(f"# {heading}\n")[2]
        with mock.patch.dict(refine3d.ENCODERS), mock.patch.dict(BENCHMARKS):
            exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {"__name__": "__main__"} | names)
        return capsys.readouterr().out.splitlines()

    return run


def test_a_new_loss(example):
    without, with_it = (float(line.split()[1]) for line in example("docs/extending.md", "A new loss"))
    assert with_it > without + 0.01


def test_another_encoder(example):
    torch.manual_seed(0)
    untuned, tuned = map(float, example("docs/extending.md", "Another encoder")[0].split())
    assert tuned > untuned + 20


def test_the_python_examples_for_a_users_own_scans(example, cheap, cli):
    make(Path("scans"), *(f"{name}/{k}.npy" for name in ("cup", "pot") for k in range(6)))
    cli("train", "--data", "scans", "--backbone", "small", "--shots", "1", "--epochs", "1", "--out", "runs/mine")
    np.save("new.npy", xyz := np.load("scans/cup/0.npy"))
    trimesh.PointCloud(xyz).export("new.ply")
    share, from_file, from_array = (line.split() for line in example("docs/own-data.md", "In Python"))
    printed = cli("predict", "new.ply", "--run", "runs/fitted", "--csv").split(",")[13]
    assert from_file[0] == from_array[0] == printed and float(*share) in [right / 6 for right in range(7)]

    Path("rows.tsv").write_text(cli("embed", "scans", "--run", "runs/mine", "--out", "z.npy"))
    files, cosines = zip(*map(str.split, example("docs/own-data.md", "Search by similarity")), strict=True)
    assert Path(files[0]) == Path("scans/cup/0.npy") and float(cosines[0]) > 0.999 > float(cosines[2])


def test_the_readmes_method_on_tensors(example, cheap):
    names = {"clouds": sphere(4, 200), "labels": torch.arange(4) % 2, "new_clouds": sphere(3, 200, 1)}
    assert example("README.md", "The method, on tensors", **names) == ["torch.Size([3, 2])"]


def test_a_new_benchmark(example, cheap):
    Path("data/cups").mkdir(parents=True)
    for seed, split in enumerate(["train", "test"]):
        with h5py.File(f"data/cups/{split}.h5", "w") as file:
            file["label"] = [0, 0, 0, 1, 1, 1]
            file["data"] = sphere(6, 200, seed) * torch.tensor([[1, 5, 1]] * 3 + [[5, 1, 5]] * 3)[:, None]
    assert ast.literal_eval(example("docs/extending.md", "A new benchmark")[0]) == {"all": 100}
