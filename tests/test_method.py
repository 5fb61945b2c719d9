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
from refine3d import Config, Inference, UserError
from refine3d.harness import devices
from tests import oracle
from tests.stand_in_model import SMALL, fine_tuned, load_state, shots_of, sphere, ulip_state

STATE = ulip_state(**SMALL)


def tuned(objects=6, kind=Config, **settings):
    model, config = load_state(STATE, 16), kind(data="", **{"views": 3, "epochs": 2, "batch_size": 4} | settings)
    return model, fine_tuned(model, shots_of(sphere(objects, 128)), config)


def changed(model):
    return {key for key, value in model.encoder.state_dict().items() if not value.equal(model.backbone.state[key])}


def test_training_is_table_1s_sgd_on_equation_8():
    """The oracle is given the same views in the same order, and ends with the same weights."""
    model, losses = tuned(alpha=0.5)
    config, ((clouds, *_), labels, (_, z_text), z_image) = Config(data=""), shots_of(sphere(6, 128))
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


def test_several_renders_give_the_mean_of_their_losses():
    _, labels, (_, z_text), z_image = shots_of(sphere(5, 32), renders=3)
    z = F.normalize(torch.randn(5, 2, 512, generator=torch.Generator().manual_seed(0)), dim=2)
    ours = refine3d.loss_per_view(z, refine3d.Batch(None, (), labels, z_text, z_image), Config(data="", alpha=0.7))
    objects = torch.arange(5).repeat_interleave(2)
    each = [oracle.loss(z.flatten(0, 1), objects, labels, z_text, one, alpha=0.7) for one in z_image.unbind(1)]
    assert_close(ours.mean(), torch.stack(each).mean())


class Spread(Config):
    def extra_loss(self, z, batch):
        assert z.shape[:2] == (len(batch.labels), 3)
        return 100 * z.flatten(0, 1).var(0).sum()


@pytest.mark.parametrize("tune", ["last", "all"])
@pytest.mark.parametrize("room", [0, 2**30])
def test_chunks_and_recomputing_change_no_loss_even_one_that_compares_views(tune, room):
    with mock.patch.dict(devices.CHUNK_VALUES, cpu=1), mock.patch.object(devices, "HOST_BUDGET", room):
        one_by_one = tuned(kind=Spread, tune=tune)[1]
    assert one_by_one == pytest.approx(tuned(kind=Spread, tune=tune)[1], rel=1e-4)
    assert one_by_one != pytest.approx(tuned(tune=tune)[1], rel=1e-2)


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
    model = refine3d.load("tiny", device="cpu")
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
    assert refine3d.decide(probabilities[None], Inference()).argmax(1).tolist() == [winner]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 2**31), st.integers(1, 8), st.integers(1, 9))
def test_the_vote_is_a_plain_count(seed, views, top):
    probabilities = torch.randn(4, views, 3, generator=torch.Generator().manual_seed(seed)).softmax(2)
    for rows, ours in zip(
        probabilities.tolist(), refine3d.decide(probabilities, Inference(top=top)).argmax(1), strict=True
    ):
        votes = [row.index(max(row)) for row in sorted(rows, key=max, reverse=True)[:top]]
        assert ours == max(votes, key=votes.count)


def test_the_confidence_is_the_winners_among_its_voters_or_the_mean_of_the_kept_views():
    views = torch.tensor([[[0.55, 0.45], [0.02, 0.98], [0.5, 0.5], [0.65, 0.35]]])
    assert_close(refine3d.decide(views, Inference()), torch.tensor([[0.6, 0.4]]))
    assert_close(refine3d.decide(views, Inference(aggregate="mean")), torch.tensor([[1.22, 1.78]]) / 3)
    assert_close(refine3d.decide(views, Inference(aggregate="mean", top=9)), torch.tensor([[0.43, 0.57]]))


def test_a_prediction_ignores_batch_size_and_order():
    model, (objects, _, classes, _) = refine3d.load("tiny", device="cpu"), shots_of(sphere(9, 1024))
    chances = refine3d.classify(model, objects, classes, Inference())
    for rows in [4], [8, 2, 5]:
        assert_close(refine3d.classify(model, objects.rows(rows), classes, Inference()), chances[rows])


def test_views_are_drawn_a_bounded_batch_at_a_time():
    batches = refine3d.test_views(sphere(64, 10_000), range(1024), Inference())
    assert next(batches).numel() < 2**24


@pytest.mark.parametrize("settings", [{}, {"tune": "middle"}, {"tune": "all"}, {"reestimate_bn": True}], ids=str)
def test_two_tunings_share_only_their_common_layers(settings):
    model, original, clouds = tuned(lr=0.05, **settings)[0], load_state(STATE, 16), sphere(2, 128)
    assert refine3d.runs.Saved({}, dict.fromkeys(changed(model)), {}, {}).frozen_blocks(12) == model.frozen
    assert_close(
        refine3d.embed([model, original], clouds), torch.stack([model.encoder(clouds), original.encoder(clouds)])
    )


@pytest.mark.filterwarnings("ignore")
def test_an_exported_traced_or_compiled_encoder_gives_the_same_embedding(tmp_path):
    encoder, clouds = refine3d.load("tiny", device="cpu").encoder, sphere(5, 256, seed=1)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(encoder, (sphere(2, 256),), dynamic_shapes=any_batch), tmp_path / "e.pt2")
    assert_close(torch.export.load(tmp_path / "e.pt2").module()(clouds), encoder(clouds))
    assert_close(torch.jit.trace(encoder, sphere(2, 256))(clouds), encoder(clouds))
    assert_close(torch.compile(encoder, fullgraph=True, backend="aot_eager")(clouds), encoder(clouds))


def test_encode_points_puts_a_cloud_in_the_unit_ball_and_leaves_one_that_is_there():
    model, clouds = refine3d.load("tiny", device="cpu"), sphere(2, 256)
    assert_close(model.encode_points(0.9 * clouds + 0.01), model.encoder(0.9 * clouds + 0.01))
    for moved in 0.05 * clouds, clouds + 0.2, 1000 * clouds.double() + 5e6:
        assert_close(model.encode_points(moved), model.encoder(clouds), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (torch.zeros(100, 3), "shape"),
        (torch.zeros(1, 5, 3), "32 to"),
        (torch.ones(1, 64, 3), "extent"),
        (torch.full((1, 64, 3), math.nan), "finite"),
    ],
)
def test_encode_points_refuses_what_it_would_misread(clouds, message):
    with pytest.raises(UserError, match=message):
        refine3d.load("tiny").encode_points(clouds)
