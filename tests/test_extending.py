"""The method on its own, and what a user may put into it."""

import ast
import shutil
import sys
import textwrap
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import refine3d
from refine3d import Config, Plus
from refine3d.harness.backbones import save_backbone
from tests.commands import QUICK_DEMO, ROOT, run
from tests.stand_in_model import sphere
from tests.test_identity import QUICK
from tests.test_method import PointMLP
from tests.test_runs import Killed, contents


@pytest.mark.parametrize("name", ["refine3d", "my_method"])
def test_the_file_and_the_kernels_alone_run_the_example_in_its_docstring(tmp_path, name):
    """Under any name, and with the original within reach."""
    shutil.copytree(ROOT / "kernels", tmp_path / "my copy/kernels")
    source = shutil.copy(ROOT / "refine3d.py", tmp_path / f"my copy/{name}.py").read_text(encoding="utf-8")
    text = ast.get_docstring(ast.parse(source))
    example = textwrap.dedent(text[text.index("    import torch") : text.index("Start at")])
    program = f"import sys, torch\nsys.path.append({str(ROOT)!r})\ntorch.manual_seed(0)\n"
    program += example.replace("from refine3d ", f"from {name} ")
    program += (
        f"print(*(m.__file__ for n, m in sys.modules.items() if n.startswith(('refine3d', {name!r}))), sep='\\n')"
    )
    answer, *files = run(sys.executable, "-c", program, cwd=tmp_path / "my copy").splitlines()
    assert answer == "tensor([0, 1, 0, 1, 0, 1, 0, 1])"
    assert len(files) > 5 and all(file.startswith(str(tmp_path)) for file in files if file != "None")


def test_a_tuned_layer_named_head_survives_loading(tmp_path, monkeypatch, cheap):
    monkeypatch.setitem(refine3d.ENCODERS, "PointMLP", PointMLP)
    save_backbone(tmp_path / "mlp.safetensors", PointMLP(16, 512), {"width": 16, "dim": 512})
    backbone, clouds = refine3d.load(tmp_path / "mlp.safetensors"), sphere(4, 100)
    mine = backbone.fit(clouds, ["cup", "pot"] * 2, tune="all", views=2, up="y")
    mine.save(tmp_path / "run")
    loaded = refine3d.load(tmp_path / "run")
    assert loaded.encoder.head.weight.equal(mine.encoder.head.weight) and loaded.predict(clouds) == mine.predict(clouds)
    assert not loaded.encoder.head.weight.equal(backbone.encoder.head.weight)
    assert loaded.learned.tensors["head"].equal(mine.learned.tensors["head"])


def test_plus_honours_an_edit_to_the_extra_loss(tmp_path, monkeypatch):
    config = Plus(**QUICK, out_root=tmp_path)
    plain = refine3d.train(config)["losses"][0]
    monkeypatch.setattr(Config, "extra_loss", lambda self, z, batch: 3 * z.square().sum(2).mean())
    edited = refine3d.train(config)
    assert edited["losses"][0] == pytest.approx(plain + 3) and edited["loss_terms"]["extra"] == pytest.approx([3])


@dataclass(frozen=True, kw_only=True)
class Probed(Config):
    def extra_module(self, shots):
        return nn.Linear(512, len(shots.z_text))

    def extra_loss(self, z, batch):
        return nn.functional.cross_entropy(batch.extra(z.detach().mean(1)), batch.labels)


def test_the_parameters_of_a_loss_are_seeded_trained_and_resumed(tmp_path):
    config = Probed(**QUICK | {"epochs": 4, "views": 0}, alpha=0, lr=0.1, code="unchanged", out=tmp_path / "whole")
    state, whole, steps = torch.get_rng_state(), refine3d.train(config), []
    assert torch.get_rng_state().equal(state)
    assert whole["loss_terms"]["extra"][-1] < whole["loss_terms"]["extra"][0] - 1e-3

    def kill(*_):
        steps.append(None)
        if len(steps) == 3:
            raise Killed

    torch.rand(1)
    with register_optimizer_step_pre_hook(kill):
        with pytest.raises(Killed):
            refine3d.train(config := replace(config, out=tmp_path / "killed"))
        resumed = refine3d.train(config)
    assert len(steps) == 3 + 2 and contents(config.out) == contents(whole["folder"])
    assert_close(resumed["loss_terms"], whole["loss_terms"], rtol=0, atol=0)


def test_parameters_that_nothing_would_train_are_refused(cli, monkeypatch):
    stray = nn.Linear(512, 1)
    monkeypatch.setattr(Config, "extra_loss", lambda self, z, batch: stray(z).mean())
    with pytest.raises(SystemExit, match=r"^error: extra_loss uses parameters.*extra_module"):
        cli(*QUICK_DEMO)
    stray.requires_grad_(False)
    assert "zero-shot" in cli(*QUICK_DEMO, "--split", "val")
