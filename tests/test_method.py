"""The equations, the training loop and the vote."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import refine3d
from refine3d import Config, Head, Inference, Plus, UserError
from refine3d.harness import devices
from refine3d.harness.runs import run as runs
from tests import oracle
from tests.stand_in_model import SMALL, load_state, sphere, targets, ulip_state

STATE = ulip_state(**SMALL)


def tuned(objects=6, **settings):
    model, log = load_state(STATE, 16), runs.Log()
    config = Config(data="", **{"views": 3, "epochs": 2, "batch_size": 4} | settings)
    refine3d.fine_tune(model, sphere(objects, 128), *targets(objects), config, log)
    return model, log.losses


def changed(model):
    return {key for key, value in model.encoder.state_dict().items() if not value.equal(model.backbone.state[key])}


def test_training_is_table_1s_sgd_on_equation_8():
    """The oracle is given the same views in the same order, and ends with the same weights."""
    model, losses = tuned(alpha=0.5)
    config, clouds, (labels, z_text, z_image) = Config(data=""), sphere(6, 128), targets(6)
    plain, expected = oracle.Oracle(STATE, 16, heads=1), []
    optimizer = torch.optim.SGD(plain.tune(11), lr=0.0025, momentum=0.99, weight_decay=1e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for seed in (refine3d.seed_of(config, epoch) for epoch in range(2)):
        for batch in torch.randperm(6, generator=torch.Generator().manual_seed(seed)).split(4):
            numbers = (3 * batch[:, None] + torch.arange(1, 4)).flatten()
            objects = torch.arange(len(batch)).repeat_interleave(3)
            z = plain(refine3d.make_views(clouds[batch][objects], numbers, seed, config))
            loss = oracle.loss(z, objects, labels[batch], z_text, z_image[batch, 0], alpha=0.5)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-5)
    assert_close(model.encoder.blocks[11].fc1.weight, plain.w["blocks.blocks.11.mlp.fc1.weight"], atol=1e-6, rtol=0)


def test_chunks_keep_every_negative():
    with mock.patch.object(devices, "chunk_size", return_value=1):
        one_by_one = tuned()[1]
    assert one_by_one == pytest.approx(tuned()[1], rel=1e-5)


def test_the_seed_decides_the_result():
    assert tuned()[1] == tuned()[1] != tuned(seed=2)[1]


@pytest.mark.parametrize(
    ("tune", "blocks"),
    [("last", [12]), ("late", [9, 10, 11, 12]), ("middle", [3, 4, 5, 6, 7]), ("early", [1, 2, 3, 4])],
)
def test_only_table_12s_blocks_change(tune, blocks):
    model = tuned(tune=tune, epochs=1)[0]
    assert changed(model) == {key for key in model.backbone.state for b in blocks if key.startswith(f"blocks.{b - 1}.")}


def test_full_fine_tuning_changes_every_parameter_but_no_statistic():
    model = tuned(tune="all", epochs=1)[0]
    assert changed(model) == set(dict(model.encoder.named_parameters()))


def test_batch_norm_is_estimated_anew_on_request():
    assert {"patches.bn1.running_mean", "patches.bn3.running_var"} < changed(tuned(reestimate_bn=True)[0])


@pytest.mark.parametrize(("place", "layers"), [("mlp", ["fc1", "fc2"]), ("attention", ["qkv", "proj"])])
def test_lora_leaves_plain_weights_with_a_low_rank_change(place, layers):
    model = tuned(lora_rank=2, lora_on=place, lr=0.05)[0]
    assert changed(model) == {f"blocks.11.{layer}.weight" for layer in layers}
    for key in changed(model):
        assert torch.linalg.matrix_rank(model.encoder.state_dict()[key] - model.backbone.state[key], atol=1e-5) == 2


def test_views_drawn_once_run_the_frozen_layers_once_and_may_live_on_disk():
    with mock.patch.object(refine3d.PointBERT, "below", autospec=True, side_effect=refine3d.PointBERT.below) as below:
        once = tuned(views_once=True)[1]
    assert sum(len(call.args[1]) for call in below.call_args_list) == 6 * 3
    redrawn = tuned()[1]
    assert once[:2] == pytest.approx(redrawn[:2], rel=1e-5) and once[2:] != pytest.approx(redrawn[2:], rel=1e-5)
    with mock.patch.object(devices, "HOST_BUDGET", 0), mock.patch("numpy.memmap", wraps=devices.np.memmap) as memmap:
        assert tuned(views_once=True)[1] == once
    assert memmap.called


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(UserError, match="stopped being finite"):
        tuned(lr=1e30)


def test_a_class_is_the_normalised_mean_of_its_sentences(cheap):
    model = refine3d.load("tiny")
    a, b, c = model.encode_text(["a", "b", "c"])
    assert_close(model.encode_classes([["a", "b"], ["c"]]), torch.stack([F.normalize(a + b, dim=0), c]))


def test_a_view_turns_about_the_up_axis_and_scales_as_a_whole():
    clouds = sphere(1, 64).expand(200, -1, -1)
    views = refine3d.make_views(clouds, torch.arange(200), 1, Inference(jitter=0))
    factors = views.norm(dim=2) / clouds.norm(dim=2)
    assert views[0].equal(clouds[0]) and 0.8 <= factors.min() < 0.82 and 1.18 < factors.max() <= 1.2
    assert_close(views[..., 1], clouds[..., 1] * factors[:, :1])


@pytest.mark.parametrize(
    ("views", "winner"),
    [
        ([(0, 0.9), (1, 0.8), (1, 0.7), (0, 0.6), (0, 0.5)], 1),  # the two least confident have no say
        ([(0, 0.5), (1, 0.7), (2, 0.9), (0, 0.8), (0, 0.4)], 2),  # a tie goes to the most confident
    ],
)
def test_the_vote(views, winner):
    probabilities = torch.tensor([[p if c == label else (1 - p) / 2 for c in range(3)] for label, p in views])
    assert refine3d.decide(probabilities[None], Inference())[0].tolist() == [winner]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 2**31), st.integers(1, 8), st.integers(1, 9))
def test_the_vote_is_a_plain_count(seed, views, top):
    probabilities = torch.randn(4, views, 3, generator=torch.Generator().manual_seed(seed)).softmax(2)
    for rows, ours in zip(probabilities.tolist(), refine3d.decide(probabilities, Inference(top=top))[0], strict=True):
        votes = [row.index(max(row)) for row in sorted(rows, key=max, reverse=True)[:top]]
        assert ours == max(votes, key=votes.count)


def test_a_prediction_ignores_batch_size_and_order():
    model, clouds, z_text = refine3d.load("tiny"), sphere(9, 1024), targets(1)[1]
    labels, chances = refine3d.classify(model, clouds, list("abcd"), z_text, Inference())
    for rows in [4], [8, 2, 5]:
        alone = refine3d.classify(model, clouds[rows], list("abcd"), z_text, Inference())
        assert alone[0].equal(labels[rows])
        assert_close(alone[1], chances[rows])


@pytest.mark.parametrize("tune", ["last", "middle", "all"])
def test_two_tunings_share_only_their_common_layers(tune):
    model, original, clouds = tuned(tune=tune, lr=0.05)[0], load_state(STATE, 16), sphere(2, 128)
    model.run = runs.Saved({key: model.encoder.state_dict()[key] for key in changed(model)}, {})
    assert_close(
        refine3d.embed([model, original], clouds), torch.stack([model.encoder(clouds), original.encoder(clouds)])
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 256), (256, 64)])
def test_onednn_gives_the_same_values_and_gradients(inputs, outputs):
    layer, x = refine3d.Linear(inputs, outputs), torch.randn(4, 100, inputs, requires_grad=True)
    results = []
    for wanted in True, False:
        with mock.patch.object(devices, "ONEDNN", wanted):
            y = layer(x)
        results.append((y, *torch.autograd.grad(y.square().mean(), [x, layer.weight, layer.bias])))
    assert_close(*results)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (torch.zeros(100, 3), "shape"),
        (torch.zeros(1, 5, 3), "32 to"),
        (1000 * sphere(1, 64), "unit ball"),
        (torch.full((1, 64, 3), math.nan), "finite"),
    ],
)
def test_encode_points_refuses_what_it_would_misread(clouds, message):
    with pytest.raises(UserError, match=message):
        refine3d.load("tiny").encode_points(clouds)


def test_distillation_keeps_embeddings_near_the_untuned_ones():
    clouds, moved = sphere(6, 128), []
    for weight in 0, 50:
        model, config = load_state(STATE, 16), Plus(data="", views=3, distill=weight)
        before = model.encode_points(clouds)
        refine3d.fine_tune(model, clouds, *targets(6), config, runs.Log(), refine3d.distillation(model, config))
        moved.append(1 - (before * model.encode_points(clouds)).sum(1).mean())
    assert 0 < moved[1] < moved[0] / 3


def test_the_head_is_the_gaussian_log_likelihood():
    model, clouds, labels, config = load_state(STATE, 16), sphere(9, 128), torch.arange(9) % 3, Plus(data="")
    head, z = (
        Head.fit(model, clouds, labels, list("abc"), config),
        refine3d.embed_test_views([model], clouds, config)[0],
    )
    means = torch.stack([z[labels == c].mean((0, 1)) for c in range(3)])
    covariance = (z - means[labels, None]).flatten(0, 1).T.cov(correction=0)
    covariance += (covariance.trace() / 1024 + 1e-6) * torch.eye(512)
    likelihood = torch.distributions.MultivariateNormal(means.double(), covariance.double()).log_prob(z[:, :1].double())
    expected = 0.35 * (3 - 1) / (3 + 15) * (likelihood - likelihood.amax(1, keepdim=True)).float()
    assert_close(head.rerank(torch.zeros(9, 3), z[:, 0], list("abc")), expected, atol=0.02, rtol=0.01)


def test_the_head_reorders_its_own_classes_and_leaves_new_names_their_chance():
    head, z = Head(["cup", "mug", "no shots"], torch.tensor([[0.0, 0], [9, 0]])), torch.ones(2, 1)
    logits = torch.tensor([[1.0, 2, 3], [1, 4, 3]])
    assert head.rerank(logits, z, ["mug", "no shots", "cup"]).tolist() == [[3, 2, -4], [3, 4, -4]]
