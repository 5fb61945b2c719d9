"""The encoder and the training loop on each device that this machine has. Needs only torch, NumPy and pytest."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import refine3d
from refine3d.harness import devices
from refine3d.harness.runs import run as runs
from tests.oracle import Oracle
from tests.stand_in_model import SMALL, load_state, sphere, targets, ulip_state

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
TOLERANCE = {"fp32": 2e-5, "bf16": 2e-2}
pytestmark = pytest.mark.parametrize("device", DEVICES)


def error(ours, theirs):
    """Both have unit length once normalised, so this is the relative error of the worst row."""
    return (ours.cpu() - F.normalize(torch.as_tensor(theirs), dim=-1)).norm(dim=-1).max()


@pytest.mark.parametrize(("layout", "inputs"), [("xyz", ["1024", "8192"]), ("xyzrgb", ["rgb"])])
def test_points_match_ulips_own_code(device, layout, inputs, shared, seeded_state):
    expected = np.load(shared / "parity/expected.npz")
    state = {key: value for key, value in seeded_state(layout).items() if "point_enc" in key or "pc_proj" in key}
    model = load_state(state, device=device, precision="fp32")
    for name in inputs:
        assert error(model.encode_points(expected[f"points_{name}"]), expected[f"embedding_{name}"]) < TOLERANCE["fp32"]
    model.backbone.precision = "bf16"
    first = model.encode_points(expected[f"points_{inputs[0]}"][:1])
    assert 1e-4 < error(first, expected[f"embedding_{inputs[0]}"][:1]) < TOLERANCE["bf16"]


@pytest.mark.parametrize("precision", TOLERANCE)
def test_points_match_the_oracle(device, precision):
    state, clouds = ulip_state(**SMALL), sphere(3, 300)
    ours = load_state(state, 24, device=device, precision=precision).encode_points(clouds)
    assert error(ours, Oracle(state, 24, heads=1)(clouds)) < TOLERANCE[precision]


def losses(device, precision, **settings):
    model, log = load_state(ulip_state(**SMALL), 16, device=device, precision=precision), runs.Log()
    config = refine3d.Config(data="", views=4, epochs=5, batch_size=4, **settings)
    with devices.repeatable(model.backbone.device):
        refine3d.fine_tune(model, *(tensor.to(device) for tensor in (sphere(8, 200), *targets(8))), config, log)
    return log.losses


@pytest.mark.parametrize("settings", [{}, {"views_once": True}, {"tune": "all"}], ids=str)
def test_training_follows_the_cpu_and_repeats_exactly(device, settings):
    reference = losses("cpu", "fp32", **settings)
    assert sum(reference[-2:]) < sum(reference[:2])
    assert losses(device, "fp32", **settings) == pytest.approx(reference, rel=5e-3)
    mixed = losses(device, "bf16", **settings)
    assert mixed == pytest.approx(reference, rel=5e-2)
    assert mixed == losses(device, "bf16", **settings)
