"""The encoder and the training loop on each device that this machine has. Needs only torch, NumPy and pytest."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import refine3d
from tests.oracle import Oracle
from tests.stand_in_model import SMALL, fine_tuned, load_state, shots_of, sphere, ulip_state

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
    model = load_state(ulip_state(**SMALL), 16, device=device, precision=precision)
    config = refine3d.Config(views=4, epochs=5, batch_size=4, **settings)
    return fine_tuned(model, shots_of(sphere(8, 200), device), config).losses


@pytest.mark.parametrize("settings", [{}, {"views_once": True}, {"tune": "all"}], ids=str)
def test_training_follows_the_cpu_and_repeats_exactly(device, settings):
    reference = losses("cpu", "fp32", **settings)
    assert sum(reference[-2:]) < sum(reference[:2])
    if device != "cpu":
        assert losses(device, "fp32", **settings) == pytest.approx(reference, rel=5e-3)
    mixed = losses(device, "bf16", **settings)
    assert mixed == pytest.approx(reference, rel=5e-2) and mixed != reference
    assert mixed == losses(device, "bf16", **settings)


@pytest.mark.parametrize(("channels", "hidden", "count"), [(3, 128, 1001), (6, 128, 3), (3, 32, 130), (3, 8, 5)])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), (torch.bfloat16, 1e-2)])
def test_the_frozen_patch_encoder_is_the_plain_one(device, channels, hidden, count, precision, tolerance):
    layer = load_state(ulip_state(channels, hidden, 64), device=device).encoder.patches
    patches = torch.randn(1, count, 32, channels, generator=torch.Generator().manual_seed(0)).to(device) / 5
    with torch.autocast(device, precision, enabled=bool(precision)):
        quick = layer(patches)[0]
    plain = layer.out(layer.plain(patches[0]))
    assert ((quick - plain).norm(dim=1) / plain.norm(dim=1)).max() < tolerance


def test_repeated_calls_follow_new_clouds_and_new_weights(device):
    """On a GPU the later ones replay a recording."""
    state = ulip_state(3, 32, 64)
    model, fresh = (load_state(state, 24, device=device, precision="bf16") for _ in range(2))
    results = [model.encode_points(sphere(2, 300, seed)) for seed in range(5)]
    assert error(results[3], fresh.encode_points(sphere(2, 300, 3)).cpu()) < 1e-3 < error(results[3], results[4].cpu())
    for each in model, fresh:
        each.encoder.patches.fc2.weight.neg_()
    assert error(model.encode_points(sphere(2, 300)), fresh.encode_points(sphere(2, 300)).cpu()) < 1e-3
