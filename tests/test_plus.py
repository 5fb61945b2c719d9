"""The `plus` recipe: what the shots choose, the head, distillation, and test views that stop early."""

import csv
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import refine3d
from refine3d import Plus
from refine3d.harness.data.prompts import SHIPPED
from refine3d.harness.data.task import Objects, Task
from refine3d.harness.recipes import head, plus, poses
from tests.stand_in_model import SMALL, load_state, shots_of, sphere, ulip_state

RNG = np.random.default_rng


def box(sides, seed):
    """Points on the faces of a box whose sides vary by a tenth."""
    rng = RNG(seed)
    points = rng.normal(size=(400, 3))
    return points / np.abs(points).max(1, keepdims=True) * sides * rng.uniform(0.9, 1.1, 3)


def hook(hand, seed):
    """Three arms of different lengths at right angles, at any angle. No turn makes a left one a right one."""
    rng = RNG(seed)
    arms = [np.outer(rng.random(count), axis) for count, axis in zip((200, 130, 70), np.diag([3, 2, 1.2]), strict=True)]
    points = (np.concatenate(arms) * rng.uniform(0.9, 1.1, 3) + rng.normal(0, 0.04, (400, 3))) * [1, 1, hand]
    return Rotation.random(rng=rng).apply(points)


def examples(makers, seeds):
    return [make(seed) for make in makers.values() for seed in seeds], [name for name in makers for _ in seeds]


HOOKS = {"left hook": lambda seed: hook(1, seed), "right hook": lambda seed: hook(-1, 1000 + seed)}
SLABS = {"wall": lambda seed: box([1, 1, 0.1], seed), "floor": lambda seed: box([1, 0.1, 1], 1000 + seed)}


@pytest.fixture
def small(cheap):
    return refine3d.load("small")


def test_the_shots_choose_principal_axes_where_pose_is_noise_and_keep_left_from_right(small, tmp_path, cli):
    small.fit(*examples(HOOKS, range(8)), raw=True).save(tmp_path / "run")
    model, (clouds, labels) = refine3d.load(tmp_path / "run"), examples(HOOKS, range(8, 18))
    assert "principal axes" in model.results["chosen"] and model.score(clouds, labels) >= 0.9
    turned = [Rotation.random(rng=0).apply(cloud) for cloud in clouds]
    assert (model.embed(turned) @ model.embed(clouds).T).argmax(1).tolist() == list(range(20))
    assert {each["up"] for each in model.predict(turned)} == {"any"}
    np.save("turned.npy", turned[0])
    assert cli("embed", "turned.npy", "--run", "run") == "0\tturned.npy\tany pose\n"


def test_the_shots_choose_upright_where_only_that_tells_the_classes_apart(small):
    model = small.fit(*examples(SLABS, range(6)), up="y", epochs=1)
    assert "upright" in model.results["chosen"] and model.score(*examples(SLABS, range(6, 12))) == 1
    with pytest.raises(refine3d.UserError, match="only upright"):
        model.predict([box([1, 1, 1], 0)], up="any")
    assert not small.fit(*examples(SLABS, range(6)), up="any").learned.upright


def test_too_few_shots_fall_back_to_the_text_unless_the_names_are_codes(small):
    clouds, labels = examples(SLABS, range(2))
    named, coded = (small.fit(clouds, each, up="y", epochs=1) for each in (labels, [7, 7, 8, 8]))
    assert named.learned.upright and named.learned.tensors["text"] == 1 and not named.learned.tensors["head"].any()
    assert coded.learned.tensors["text"] == 0 and coded.score(clouds, [7, 7, 8, 8]) == 1


@pytest.mark.parametrize("makers", [SLABS, HOOKS], ids=["upright", "pose-free"])
def test_names_without_shots_are_scored_by_both_encoders_on_the_upright_cloud(small, makers):
    model = small.fit(*examples(makers, range(6)), up="y", lr=0.01)
    clouds, z_text = sphere(3, 256), small.encode_text(["kettle", "jar", "pan"])
    config = replace(model.config, test_views=1)
    ours = model.answer(Objects.of(clouds), ["kettle", "jar", "pan"], z_text, config).probabilities
    tuned, untuned = model.encode_points(clouds), small.encode_points(clouds)
    assert tuned.equal(untuned) != model.learned.upright
    assert_close(ours, ((tuned + untuned) / 2 @ z_text.T / config.temperature).softmax(1))


def test_a_class_with_one_shot_keeps_the_chance_that_its_name_gives_it(shared):
    config = refine3d.Config(data="modelnet40", data_root=shared / "data", split="val", protocol="all-classes")
    (part,) = Task(config, training=False).parts
    chairs, sofas, beds = (part.clouds[part.labels == part.classes.index(n), :, :3] for n in ("chair", "sofa", "bed"))
    shots, labels = [*chairs[:12], *sofas[:12], beds[0]], ["chair"] * 12 + ["sofa"] * 12 + ["bed"]
    model = refine3d.load("small").fit(shots, labels, up="y", prompts=SHIPPED / "modelnet40.json")
    trusting = model.score(beds[1:], ["bed"] * 19)
    del model.learned.tensors["trust"]
    assert trusting >= 0.8 and trusting > model.score(beds[1:], ["bed"] * 19)


def test_size_tells_apart_one_shape_at_two_sizes_in_any_pose_and_another_size_is_unknown(small):
    makers = {"short": lambda seed: 150 * hook(1, seed), "long": lambda seed: 200 * hook(1, 1000 + seed)}
    model, (clouds, labels) = small.fit(*examples(makers, range(4)), use_size=True), examples(makers, range(4, 14))
    assert model.score(clouds, labels) == 1
    assert np.mean([each["unknown"] for each in model.predict(clouds)]) < 0.5
    assert all(each["unknown"] for each in model.predict([cloud * factor for cloud in clouds for factor in (0.3, 3)]))


def test_train_names_the_mislabelled_files_and_gives_every_file_an_opinion(cli, cheap):
    sides = {"rod": [0.1, 1, 0.1], "slab": [1, 0.1, 1], "cube": [1, 1, 1]}
    for place, (name, each) in enumerate(sides.items()):
        Path("shapes", name).mkdir(parents=True)
        for k in range(12):
            np.save(f"shapes/{name}/{name}{k}.npy", box(each, 100 * place + k))
    flags = ["train", "--data", "shapes", "--backbone", "small", "--shots", "6", "--epochs", "1", "--up", "y", "--out"]
    assert "Check these labels" not in cli(*flags, "clean")
    Path("shapes/rod/rod0.npy").rename("shapes/cube/rod0.npy")
    Path("shapes/slab/slab0.npy").rename("shapes/rod/slab0.npy")
    named = [line.strip() for line in cli(*flags, "spoilt").splitlines() if "looks like" in line]
    assert sorted(named) == [
        "cube/rod0.npy: labelled cube, looks like rod",
        "rod/slab0.npy: labelled rod, looks like slab",
    ]
    rows = list(csv.DictReader(Path("spoilt/predictions.csv").read_text().splitlines()))
    assert len({row["id"] for row in rows}) == 36 and sum(row["part"] == "untested" for row in rows) == 18
    assert "both right" in cli("compare", "spoilt", "spoilt")


def test_a_run_embeds_each_view_once_and_the_next_run_remembers_none(small):
    clouds, seen = sphere(5, 128), []
    small.encoder.blocks[0].register_forward_hook(lambda block, inputs, x: seen.append(len(x)))
    with head.remembering():
        first = head.features_of(small.untuned, clouds[:3], 2, True, Plus())
        again = head.features_of(small.untuned, clouds, 3, True, Plus())
    assert sum(seen) == 5 * 3 and again[:3, :2].equal(first)
    assert_close(head.features_of(small.untuned, clouds, 3, True, Plus()), again, atol=1e-4, rtol=0)
    assert sum(seen) == 2 * 5 * 3


def test_distillation_keeps_embeddings_near_the_untuned_ones():
    encoder, clouds, moved = load_state(ulip_state(**SMALL), 16).encoder, sphere(6, 128), []
    for weight in 0, 50:
        tuned = refine3d.tune(encoder, shots_of(clouds), Plus(views=3, distill=weight)).encoder
        moved.append(1 - (encoder(clouds) * tuned(clouds)).sum(1).mean())
    assert 0 < moved[1] < moved[0] / 3


@pytest.mark.parametrize("width", [5, 50], ids=["fewer features than views", "more"])
def test_the_gaussians_are_log_likelihoods(width):
    x, labels = torch.randn(9, 4, width, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 3
    x[..., 0] += 5 * labels[:, None]
    means = torch.stack([x[labels == c].mean((0, 1)) for c in range(3)])
    covariance = ((x + x.mean(1, keepdim=True)) / 2 - means[labels, None]).flatten(0, 1).T.cov(correction=0)
    normal = torch.distributions.MultivariateNormal(means, covariance + 0.1 * torch.eye(width))
    ours = head.logits(x[:, 0], head.gaussians(x, labels, 3, floor=0.1))
    assert_close(ours.log_softmax(1), normal.log_prob(x[:, :1]).log_softmax(1), atol=1e-3, rtol=1e-4)
    best, rival = head.logits(means, head.gaussians(x, labels, 3)).topk(2).values.T
    assert (best - rival).median() == pytest.approx(head.LEAD, abs=1e-3)


def test_held_out_logits_know_nothing_of_their_own_labels():
    x, labels = torch.randn(60, 1, 200, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 3
    assert head.logits(x[:, 0], head.gaussians(x, labels, 3)).argmax(1).equal(labels)
    assert (head.held_out(x, labels, torch.arange(60) % 4, 3).argmax(1) == labels).float().mean() < 0.55


def test_a_source_is_weighed_by_how_well_it_explains_the_labels():
    labels, noise = torch.arange(90) % 3, torch.randn(2, 90, 3, generator=torch.Generator().manual_seed(0))
    useless, telling = head.weigh([(4 * noise[0], 1), (noise[1] + 2 * torch.eye(3)[labels], 1)], labels)[1]
    assert useless <= 0.125 and telling >= 1


def test_known_classes_are_reordered_and_leave_other_names_their_chance():
    known = torch.tensor([True, False, True])
    assert plus.reordered(torch.tensor([[1.0, 2, 3]]), known, torch.tensor([[9.0, 2]])).tolist() == [[3, 2, -4]]


def test_principal_axes_and_their_views_never_mirror_and_ignore_the_pose():
    clouds = torch.tensor(np.stack([hook(1, 0), Rotation.random(rng=1).apply(hook(1, 0))])).float()
    for k in range(4):
        first, second = poses.view(poses.principal(clouds), k, False, Plus())
        assert_close(first, second, atol=1e-4, rtol=0)
    assert all(np.linalg.det(np.eye(3)[:, axes] * signs) == 1 for axes, signs in poses.TURNS)


def test_each_object_gets_views_until_it_is_sure_whatever_the_others_get(small):
    model = small.fit(*examples(SLABS, range(6)), up="y", epochs=0)
    clouds = model.reader([box([1, k / 8, 1 - k / 9], k) for k in range(1, 9)], model.config).batches("cpu")
    objects, z_text = Objects.of(next(clouds).objects.clouds), model.encode_classes([["a"], ["b"]])

    def answer(sure):
        return model.answer(objects, model.classes, z_text, replace(model.config, sure=sure, test_views=6, up=None))

    running = answer(0).views.cumsum(1) / torch.arange(1, 7)[:, None]
    best, rival = running.topk(2).values.unbind(2)
    needed = torch.cat([best[:, :5] >= 9 * rival[:, :5], torch.ones(8, 1)], 1).argmax(1) + 1
    assert needed.min() == 1 < needed.max()
    with mock.patch.object(plus, "under_both", side_effect=plus.under_both) as embed:
        assert_close(answer(9).probabilities, running[range(8), needed - 1], atol=1e-4, rtol=0)
    assert sum(len(call.args[2]) for call in embed.call_args_list) == needed.sum()
