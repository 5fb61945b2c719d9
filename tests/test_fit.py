"""`fit`, `score` and `save`, from Python."""

import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import refine3d
from refine3d import UserError
from tests.stand_in_model import cheap_towers, sphere

STRETCH = {"disc": [1, 0.1, 1], "rod": [0.1, 1, 0.1]}
QUICK = {"views": 2, "epochs": 2, "up": "y"}
LABELS = ["rod", "disc"] * 4


def shapes(labels, seed=0):
    return sphere(len(labels), 200, seed) * torch.tensor([STRETCH[label] for label in labels])[:, None]


CLOUDS, OTHERS = shapes(LABELS), shapes(LABELS, seed=1)


@pytest.fixture(scope="module", autouse=True)
def towers():
    with cheap_towers():
        yield


@pytest.fixture(scope="module")
def tiny(towers):
    return refine3d.load("tiny")


@pytest.fixture(scope="module")
def mine(tiny):
    return tiny.fit(CLOUDS, LABELS, **QUICK)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    top = tmp_path_factory.mktemp("shapes")
    for k, (cloud, label) in enumerate(zip(CLOUDS, LABELS, strict=True)):
        (top / label).mkdir(exist_ok=True)
        np.save(top / label / f"{k}.npy", cloud)
    return [top / label / f"{k}.npy" for k, label in enumerate(LABELS)]


def assert_same(model, other):
    assert model.classes == other.classes and model.predict(OTHERS) == other.predict(OTHERS)
    assert_close(model.tensors(), other.tensors(), rtol=0, atol=0)


def test_a_fitted_model_knows_its_classes_and_leaves_the_backbone_alone(tiny, mine):
    assert [each["label"] for each in mine.predict(OTHERS)] == LABELS
    assert (mine.score(OTHERS, LABELS), mine.score(OTHERS, ["Rod"] * 8), mine.score(OTHERS, LABELS[::-1])) == (
        1,
        0.5,
        0,
    )
    assert (repr(tiny), repr(mine)) == ("Model(tiny)", "Model(tiny, plus on 8 shots of disc, rod)")
    assert_close(tiny.encoder.state_dict(), refine3d.load("tiny").encoder.state_dict(), rtol=0, atol=0)


class Numbered(Dataset):
    classes = ("rod", "disc")

    def __len__(self):
        return len(CLOUDS)

    def __getitem__(self, place):
        return CLOUDS[place % len(CLOUDS)], torch.tensor(place % 2)


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(CLOUDS, LABELS, strict=True)


FORMS = {
    "arrays": lambda _: (list(CLOUDS.numpy()), np.array(LABELS)),
    "one array, backwards": lambda _: (CLOUDS.numpy()[::-1], LABELS[::-1]),
    "files": lambda files: ([str(files[0]), *files[1:]], LABELS),
    "a Dataset": lambda _: (Numbered(),),
    "a stream": lambda _: (Streamed(),),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_and_the_order_of_the_shots_change_nothing(tiny, mine, files, form):
    assert_same(tiny.fit(*FORMS[form](files), **QUICK), mine)
    assert mine.score(*FORMS[form](files)) == 1


def test_a_setting_may_be_a_number_of_numpys(tiny, mine, tmp_path):
    tiny.fit(CLOUDS, LABELS, **QUICK | {"seed": np.int64(1), "views": np.int32(2)}).save(tmp_path)
    assert_same(refine3d.load(tmp_path), mine)


def test_labels_may_be_numbers(tiny):
    numbered = tiny.fit(TensorDataset(CLOUDS, torch.arange(8) % 2), **QUICK)
    assert numbered.classes == ["0", "1"] and numbered.score(OTHERS, torch.arange(8) % 2) == 1


@pytest.mark.parametrize(("kind", "settings"), [(refine3d.Plus, {}), (refine3d.Config, {"alpha": 0, "batch_size": 3})])
def test_it_is_the_model_that_train_makes_from_the_same_shots(tiny, files, tmp_path, kind, settings):
    top = shutil.copytree(files[0].parents[1], tmp_path / "shapes/train")
    for cloud, label in zip(OTHERS[:2], LABELS, strict=False):
        (top.parent / "test" / label).mkdir(parents=True)
        np.save(top.parent / "test" / label / "a.npy", cloud)
    refine3d.train(kind(data=top.parent, backbone="tiny", out=tmp_path / "run", **QUICK | settings))
    order = [5, 2, 7, 0, 3, 6, 1, 4]
    fitted = tiny.fit(CLOUDS[order], [LABELS[k] for k in order], recipe=kind.recipe, **QUICK | settings)
    assert_same(fitted, refine3d.load(tmp_path / "run"))


def test_a_saved_model_answers_the_same_and_every_command_takes_it(mine, files, cli):
    mine.save("runs/mine")
    assert_same(refine3d.load("runs/mine"), mine)
    assert cli("predict", files[0], "--run", "runs/mine").startswith(f"{files[0]}: rod")
    assert "every shape was a shot" in cli("eval", "--data", files[0].parents[1], "--run", "runs/mine")


def test_saving_loses_no_other_model(tiny, mine, tmp_path):
    mine.save(tmp_path), mine.save(tmp_path)
    assert not (tmp_path / "earlier").exists()
    with pytest.raises(UserError, match="holds a run with other settings or other data"):
        tiny.fit(OTHERS, LABELS, **QUICK).save(tmp_path)
    assert_same(refine3d.load(tmp_path), mine)


@pytest.mark.parametrize(
    ("given", "flags", "message"),
    [
        ((CLOUDS,), {}, "Give the labels too"),
        ((CLOUDS, LABELS[1:]), {}, "8 shapes and 7 labels"),
        (([], []), {}, "0 shapes"),
        ((CLOUDS, ["rod", "Rod"] * 4), {}, "two or more classes"),
        ((CLOUDS, [0.5, 1.5] * 4), {}, "cannot be 0.5"),
        ((CLOUDS, [None, "rod"] * 4), {}, "cannot be None"),
        ((CLOUDS, torch.eye(8)), {}, "A label must be"),
        ((CLOUDS[:2], "ab"), {}, "one label for each"),
        (("shapes", LABELS), {}, "use `train`"),
        (([CLOUDS[0], CLOUDS[1, :5]], LABELS[:2]), {}, "array 1"),
        (([CLOUDS[0], None], LABELS[:2]), {}, "array 1"),
        (([CLOUDS[0], [[1, 2, 3], [4]]], LABELS[:2]), {}, "rows of different lengths"),
        (([CLOUDS[0], "absent.ply"], LABELS[:2]), {}, "absent.ply"),
        (([CLOUDS[0], CLOUDS[0]], LABELS[:2]), {}, "one shape in two classes"),
        ((CLOUDS, LABELS), {"epoch": 3}, "takes no epoch.*epochs"),
        ((CLOUDS, LABELS), {"device": "cpu"}, "takes no device"),
        ((CLOUDS, LABELS), {"lr": -1}, "--lr cannot be -1"),
        ((CLOUDS, LABELS), {"lr": "0.1"}, "--lr cannot be"),
        ((CLOUDS, LABELS), {"epochs": 2.5}, "--epochs cannot be 2.5"),
        ((CLOUDS, LABELS), {"recipe": "best"}, "no recipe 'best'"),
        ((CLOUDS, LABELS), {"recipe": "paper", "up": "any"}, "needs upright objects"),
    ],
)
def test_bad_input_is_named(tiny, given, flags, message):
    with pytest.raises(UserError, match=message):
        tiny.fit(*given, **flags)


def test_only_a_backbone_is_fitted_and_only_a_fitted_model_is_saved(tiny, mine, tmp_path):
    with pytest.raises(UserError, match="untouched backbone"):
        mine.fit(CLOUDS, LABELS)
    with pytest.raises(UserError, match="nothing to save"):
        tiny.save(tmp_path)
