"""The equations, the training loop and the vote."""

import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import refine3d
from refine3d import Config, UserError
from refine3d.harness import devices
from refine3d.harness.quick import Quick
from refine3d.harness.recipes import Learned, Question
from refine3d.harness.recipes.paper import under_both
from refine3d.harness.runs.journal import Journal
from tests import oracle
from tests.stand_in_model import SMALL, fine_tuned, load_state, shots_of, sphere, ulip_state

STATE = ulip_state(**SMALL)


def tuned(objects=6, kind=Config, **settings):
    """A model of the tuned encoder, and the losses."""
    model, config = load_state(STATE, 16), kind(**{"views": 3, "epochs": 2, "batch_size": 4} | settings)
    encoder, _, losses = fine_tuned(model, shots_of(sphere(objects, 128)), config)
    assert not changed(model)
    return dataclasses.replace(model, learned=Learned(encoder.inner), taught=list("abcd")), losses


def changed(model):
    return {key for key, value in model.encoder.state_dict().items() if not value.equal(model.backbone.state[key])}


def test_training_is_table_1s_sgd_on_equation_8():
    """The oracle is given the same views in the same order, and ends with the same weights."""
    model, losses = tuned(alpha=0.5)
    config, (clouds, labels, z_text, z_image) = Config(), shots_of(sphere(6, 128))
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
    _, labels, z_text, z_image = shots_of(sphere(5, 32), renders=3)
    z = F.normalize(torch.randn(5, 2, 512, generator=torch.Generator().manual_seed(0)), dim=2)
    ours = refine3d.loss_terms(z, refine3d.Batch(labels, z_text, z_image, None, None, None), Config(alpha=0.7))
    objects = torch.arange(5).repeat_interleave(2)
    each = [oracle.loss(z.flatten(0, 1), objects, labels, z_text, one, alpha=0.7) for one in z_image.unbind(1)]
    assert_close(sum(ours.values()), torch.stack(each).mean())


def test_the_image_loss_asks_for_renders():
    with pytest.raises(ValueError, match="alpha=0"):
        fine_tuned(load_state(STATE, 16), shots_of(sphere(2, 64))._replace(z_image=None), Config(views=1))


class Spread(Config):
    def extra_loss(self, z, batch):
        assert z.shape[:2] == (len(batch.labels), 3)
        return 100 * z.flatten(0, 1).var(0).sum()


@pytest.mark.parametrize("tune", ["last", "all"])
@pytest.mark.parametrize("room", [0, 2**30])
def test_chunks_and_recomputing_change_no_loss_even_one_that_compares_views(tune, room):
    with mock.patch.object(devices, "chunk_values", lambda _: 1), mock.patch.object(devices, "HOST_BUDGET", room):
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
        config = Config(views=3, epochs=2, batch_size=4, lr=1e30)
        refine3d.tune(load_state(STATE, 16).encoder, shots_of(sphere(6, 128)), config, Journal().epochs)


def test_a_class_is_the_normalised_mean_of_its_sentences(cheap):
    model = refine3d.load("tiny", device="cpu")
    a, b, c = model.encode_text(["a", "b", "c"])
    assert_close(model.encode_classes([["a", "b"], ["c"]]), torch.stack([F.normalize(a + b, dim=0), c]))


def test_a_view_turns_about_the_up_axis_and_scales_as_a_whole():
    clouds = sphere(1, 64).expand(200, -1, -1)
    views = refine3d.make_views(clouds, torch.arange(200), 1, Config(jitter=0))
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
    assert refine3d.decide(probabilities[None], Config()).argmax(1).tolist() == [winner]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 2**31), st.integers(1, 8), st.integers(1, 9))
def test_the_vote_is_a_plain_count(seed, views, top):
    probabilities = torch.randn(4, views, 3, generator=torch.Generator().manual_seed(seed)).softmax(2)
    for rows, ours in zip(
        probabilities.tolist(), refine3d.decide(probabilities, Config(top=top)).argmax(1), strict=True
    ):
        votes = [row.index(max(row)) for row in sorted(rows, key=max, reverse=True)[:top]]
        assert ours == max(votes, key=votes.count)


def test_the_confidence_is_the_winners_among_its_voters_or_the_mean_of_the_kept_views():
    views = torch.tensor([[[0.55, 0.45], [0.02, 0.98], [0.5, 0.5], [0.65, 0.35]]])
    assert_close(refine3d.decide(views, Config()), torch.tensor([[0.6, 0.4]]))
    assert_close(refine3d.decide(views, Config(aggregate="mean")), torch.tensor([[1.22, 1.78]]) / 3)
    assert_close(refine3d.decide(views, Config(aggregate="mean", top=9)), torch.tensor([[0.43, 0.57]]))


def test_a_prediction_ignores_batch_size_and_order():
    encoder, (clouds, _, z_text, _) = refine3d.load("tiny", device="cpu").encoder, shots_of(sphere(9, 1024))
    chances = refine3d.classify(encoder, clouds, z_text, Config()).probabilities
    for rows in [4], [8, 2, 5]:
        assert_close(refine3d.classify(encoder, clouds[rows], z_text, Config()).probabilities, chances[rows])


def test_views_are_drawn_a_bounded_batch_at_a_time():
    encoder = mock.Mock(side_effect=lambda views: views[:, 0].clone())
    with mock.patch.object(refine3d, "make_views", lambda clouds, *_: clouds):
        z = refine3d.embed_views(encoder, sphere(64, 10_000), range(10), Config())
    assert z.shape == (64, 10, 3) and max(call.args[0].numel() for call in encoder.call_args_list) < 2**24


@pytest.mark.parametrize(
    ("settings", "frozen"),
    [({}, 11), ({"tune": "middle"}, 2), ({"tune": "all"}, None), ({"reestimate_bn": True}, None)],
)
def test_two_tunings_share_only_their_common_layers(settings, frozen):
    model, original, clouds = tuned(lr=0.05, **settings)[0], load_state(STATE, 16).encoder, sphere(2, 128)
    config = Config(views=0, epochs=0, **settings)
    assert model._frozen == refine3d.tune(original, shots_of(clouds), config).frozen == frozen
    question = Question(clouds, None, None, None, Quick(original, "fp32"), frozen)
    assert_close(under_both(model.encoder, question, clouds), (model.encoder(clouds), original(clouds)))


class PointMLP(refine3d.Encoder):
    def __init__(self, width, dim):
        super().__init__()
        self.stem, self.head = nn.Linear(3, width), nn.Linear(width, dim)
        self.blocks = nn.ModuleList(nn.Sequential(nn.GELU(), nn.Linear(width, width)) for _ in range(2))

    def below(self, clouds, frozen):
        return (nn.Sequential(self.stem, *self.blocks[:frozen])(clouds[..., :3]),)

    def above(self, features, frozen):
        return F.normalize(self.head(nn.Sequential(*self.blocks[frozen:])(features[0]).amax(1)).float(), dim=1)


@pytest.mark.parametrize("dim", [2, 37])
def test_any_encoder_and_text_embeddings_of_any_width_need_no_file(dim):
    torch.manual_seed(0)
    labels, z_text = torch.arange(16) % 2, torch.eye(2, dim)
    clouds = sphere(16, 64) * torch.tensor([[0.1, 1, 0.1], [1, 0.1, 1]])[labels, None]
    encoder, config = PointMLP(32, dim), Config(alpha=0, lr=0.01, momentum=0.9, epochs=60, tune="all")
    done = refine3d.tune(encoder, refine3d.Shots(clouds[:8], labels[:8], z_text), config)
    before, after = (refine3d.classify(each, clouds[8:], z_text, config) for each in (encoder, done.encoder))
    assert after.probabilities.argmax(1).tolist() == labels[8:].tolist() != before.probabilities.argmax(1).tolist()
    assert after.views.shape == (8, 5, 2)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_or_compiled_encoder_gives_the_same_embedding(tmp_path):
    encoder, clouds = refine3d.load("tiny", device="cpu").encoder, sphere(5, 256, seed=1)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(encoder, (sphere(2, 256),), dynamic_shapes=any_batch), tmp_path / "e.pt2")
    assert_close(torch.export.load(tmp_path / "e.pt2").module()(clouds), encoder(clouds))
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
