"""The `plus` recipe: distillation, the head, and test views that stop early."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import refine3d
from refine3d import Classes, Inference, Objects, Plus, PlusModel
from tests.stand_in_model import SMALL, fine_tuned, load_state, shots_of, sphere, ulip_state

STATE = ulip_state(**SMALL)
MEAN = Inference(test_views=10, top=10, aggregate="mean")


def with_head(shots, **settings):
    base = load_state(STATE, 16)
    model = PlusModel(base.encoder, base.backbone, base.frozen, taught=shots.classes.names)
    model.finish(shots, Plus(data="", **settings))
    return model


def test_distillation_keeps_embeddings_near_the_untuned_ones():
    clouds, moved = sphere(6, 128), []
    for weight in 0, 50:
        model = load_state(STATE, 16)
        fine_tuned(model, shots_of(clouds), Plus(data="", views=3, distill=weight))
        moved.append(1 - (model.untuned.encode_points(clouds) * model.encode_points(clouds)).sum(1).mean())
    assert 0 < moved[1] < moved[0] / 3


def test_the_gaussians_are_log_likelihoods():
    x, labels = torch.randn(9, 4, 5, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 3
    x[..., 0] += 5 * labels[:, None]
    maps, lead = refine3d.gaussians(x, torch.eye(3)[labels], floor=0.1)
    means = torch.stack([x[labels == c].mean((0, 1)) for c in range(3)])
    covariance = (x - means[labels, None]).flatten(0, 1).T.cov(correction=0)
    normal = torch.distributions.MultivariateNormal(means, covariance + (covariance.trace() / 10 + 0.1) * torch.eye(5))
    assert_close((x[:, 0] @ maps[:, :5].T + maps[:, 5]).log_softmax(1), normal.log_prob(x[:, :1]).log_softmax(1))
    best, rival = normal.log_prob(means[:, None]).topk(2).values.T
    assert_close(lead, (best - rival).median())


def test_each_class_is_trusted_by_its_own_number_of_shots():
    shots = shots_of(sphere(21, 128))._replace(labels=torch.tensor([0] * 17 + [1] * 3 + [3]))
    head = with_head(shots).extras
    assert head["head.classes"].tolist() == [0, 1, 3]
    assert head["head.trust"].tolist() == pytest.approx([0.35 / 2, 0.35 / 9, 0])


def test_the_head_reorders_its_own_classes_and_leaves_new_names_and_single_shots_their_chance():
    head = {"head": torch.tensor([[0.0, 0], [9, 0], [-99, 0]]), "head.trust": torch.tensor([1.0, 1, 0])}
    model = PlusModel(None, None, 0, None, ["cup", "mug", "rare"], head | {"head.classes": torch.arange(3)})

    def logits(**text):
        classes = Classes(list(text), torch.tensor([[float(each)] for each in text.values()]))
        return model.logits(torch.ones(1, 1, 1), None, classes, Inference(temperature=1)).flatten().tolist()

    assert logits(mug=1, new=2, cup=3) == [3, 2, -4]
    assert logits(mug=1, rare=2, cup=0) == [1, 2, -9]


def test_size_tells_apart_what_has_one_shape():
    shots = shots_of(sphere(1, 128).expand(32, -1, -1))
    shots = shots._replace(objects=Objects(shots.objects.clouds, shots.labels[:, None].float().expand(-1, 2)))
    for use_size, distinct in (False, 1), (True, 4):
        labels = refine3d.classify(with_head(shots, use_size=use_size), shots.objects, shots.classes, MEAN).argmax(1)
        assert len(labels.unique()) == distinct
    assert labels.equal(shots.labels)


def test_each_object_gets_views_until_it_is_sure_whatever_the_others_get():
    shots = shots_of(sphere(12, 128))
    model, every = with_head(shots, sure=4), with_head(shots, sure=0)
    running = every.look([], shots.objects, shots.classes, MEAN)[0].cumsum(1) / torch.arange(1, 11)[:, None]
    best, rival = running.topk(2).values.unbind(2)
    needed = torch.cat([best[:, :9] >= 4 * rival[:, :9], torch.ones(12, 1)], 1).argmax(1) + 1
    assert needed.min() == 1 < needed.max()

    with mock.patch.object(refine3d, "embed", side_effect=refine3d.embed) as embed:
        assert_close(
            refine3d.classify(model, shots.objects, shots.classes, MEAN),
            running[range(12), needed - 1],
            atol=1e-4,
            rtol=0,
        )
    assert sum(len(call.args[1]) for call in embed.call_args_list) == needed.sum()

    beside, untuned = model.look([model.untuned], shots.objects, shots.classes, MEAN).mean(2)
    assert_close(beside, running[range(12), needed - 1], atol=1e-4, rtol=0)
    alone = model.untuned.look([], shots.objects, shots.classes, MEAN)[0]
    assert_close(untuned, alone.cumsum(1)[range(12), needed - 1] / needed[:, None], atol=1e-4, rtol=0)


@pytest.mark.parametrize("numbers", [range(1), range(3), range(1, 3)])
def test_a_known_embedding_of_view_0_saves_that_view_and_changes_nothing(numbers):
    objects = (shots := shots_of(sphere(4, 128))).objects
    models = [with_head(shots)]
    known = objects._replace(z=refine3d.embed(models, objects.clouds))
    with mock.patch.object(refine3d, "embed", side_effect=refine3d.embed) as embed:
        z = refine3d.embed_test_views(models, known, numbers, MEAN)
    assert sum(len(call.args[1]) for call in embed.call_args_list) == 4 * (numbers.stop - 1)
    assert_close(z, refine3d.embed_test_views(models, objects, numbers, MEAN))
