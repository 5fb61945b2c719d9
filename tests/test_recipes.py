"""The paper's rivals, and the two examples in docs/recipes.md. A small seeded text tower stands in for CLIP's."""

import csv
import json
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import open_clip
import pytest
import torch
import torch.nn.functional as F

import refine3d
from refine3d import Encoder, PointBERT, Shots, UserError
from refine3d.harness.backbones import save_backbone
from refine3d.harness.backbones.prompted import PromptedText
from refine3d.harness.backbones.towers import Towers
from refine3d.harness.quick import Quick
from refine3d.harness.recipes import RECIPES, Cache, Lesson, PointPRC, Probe, Prompt, Question, baseline, probe, prompt
from refine3d.harness.runs.journal import Journal

ROOT = Path(__file__).parent.parent
SHAPE = {"channels": 3, "groups": 8, "group_size": 16, "hidden": 8, "width": 64, "depth": 3, "dim": 512}
RIVALS = {"probe": {}, "cache": {"views": 2}, "prompt": {"epochs": 3}, "point-prc": {"epochs": 3}}


class SmallTowers(Towers):
    def __init__(self, device=None):
        super().__init__("small", "seeded", device or torch.device("cpu"))

    def build(self):
        with torch.random.fork_rng():
            text = {"width": 32, "heads": 2, "layers": 4}
            model = open_clip.CLIP(512, {"layers": 1, "width": 64, "patch_size": 16, "image_size": 16}, text)
            torch.manual_seed(0)
            for name, weight in model.named_parameters():
                if "ln_" not in name:
                    weight.data = torch.randn(weight.shape) * (0.02 if "embedding" in name else 0.1)
        return model, None


@pytest.fixture(scope="module", autouse=True)
def small_towers():
    with (
        mock.patch("refine3d.harness.backbones.weights.openai_clip", SmallTowers),
        mock.patch("refine3d.harness.runs.plots.run_summary"),
    ):
        yield


def seeded_encoder(**shape):
    torch.manual_seed(0)
    return PointBERT(**SHAPE | shape).eval().requires_grad_(False)


def boxes(count, seed):
    """Rods, discs and cubes, in turn."""
    labels, sides = torch.arange(count) % 3, torch.tensor([[0.05, 1, 0.05], [0.7, 0.05, 0.7], [0.5, 0.5, 0.5]])
    noise = torch.rand(count, 64, 3, generator=torch.Generator().manual_seed(seed))
    return (2 * noise - 1) * sides[labels, None], labels


def lesson_of(count=12, **changes):
    names, towers = ["rod", "flat disc", "cube"], SmallTowers()
    shots, encoder = Shots(*boxes(count, 1), towers.encode_text(names)), Quick(seeded_encoder(), "fp32")
    lesson = Lesson(encoder, shots, Journal().epochs, torch.arange(count) % 4, names, True, None, towers, "all-classes")
    return lesson._replace(**changes)


def asked(recipe, learned, lesson, clouds, names=None):
    names = names or lesson.names
    taught = torch.tensor([lesson.names.index(name) if name in lesson.names else -1 for name in names])
    with torch.no_grad():
        z_text = recipe.describe(learned, names, lesson.towers.encode_text(names), lesson.towers)
        return recipe.answer(learned, Question(clouds, z_text, taught, None, lesson.encoder, 3)).probabilities


# On tensors.


@pytest.mark.parametrize(
    "recipe",
    [Probe(), Cache(), Prompt(epochs=10), PointPRC(epochs=10)],
    ids=lambda r: r.recipe,
)
def test_it_learns_what_zero_shot_does_not_know(recipe):
    lesson, (clouds, labels) = lesson_of(encoder=Quick(refine3d.load("tiny").encoder, "fp32")), boxes(30, 2)
    before = (lesson.encoder(clouds) @ lesson.shots.z_text.T).argmax(1)
    after = asked(recipe, recipe.learn(lesson), lesson, clouds).argmax(1)
    assert (after == labels).sum() >= max(27, (before == labels).sum() + 5)


@pytest.mark.parametrize("c", [1e-2, 1, 1e4])
def test_the_probe_minimises_the_plain_objective(c):
    z = F.normalize(torch.randn(30, 16, generator=torch.Generator().manual_seed(0)) + 2, dim=1)
    labels, subsets = torch.arange(30) % 3, torch.arange(30) % 4 != torch.arange(2)[:, None]

    def objective(maps, rows):
        logits = z[rows].double() @ maps[:, :-1].T + maps[:, -1]
        return c * F.cross_entropy(logits, labels[rows], reduction="sum") + maps[:, :-1].square().sum() / 2

    for maps, rows in zip(probe.regressions(z, labels, subsets, c), subsets, strict=True):
        best = torch.zeros(3, 17, dtype=torch.float64)
        for _ in range(20):  # Newton's method
            hessian = torch.func.jacrev(torch.func.grad(objective))(best, rows).view(51, 51)
            best = best - (hessian.pinverse(1e-12) @ torch.func.grad(objective)(best, rows).flatten()).view(3, 17)
        assert objective(maps.double(), rows) == pytest.approx(float(objective(best, rows)), rel=1e-3)


def test_the_cache_is_tip_adapters_formula():
    lesson, recipe, clouds = lesson_of(), Cache(views=0), boxes(4, 2)[0]
    learned, z = recipe.learn(lesson), lesson.encoder(clouds)
    alpha, beta = learned.tensors["values"].max(), learned.tensors["beta"]
    logits = 100 * z @ lesson.shots.z_text.T
    for key, label in zip(lesson.encoder(lesson.shots.clouds), lesson.shots.labels, strict=True):
        logits[:, label] += alpha * torch.exp(-beta * (1 - z @ key))
    torch.testing.assert_close(asked(recipe, learned, lesson, clouds), logits.softmax(1), atol=1e-4, rtol=0)


def test_a_shot_does_not_find_itself_in_the_cache_during_the_search():
    """If it did, the largest weight and sharpness would get even these meaningless labels right."""
    lesson = lesson_of(encoder=Quick(refine3d.load("tiny").encoder, "fp32"))
    lesson = lesson._replace(shots=lesson.shots._replace(labels=torch.arange(12) // 4))
    with mock.patch("refine3d.harness.recipes.cache.merit", wraps=baseline.merit) as merit:
        Cache(views=0, most_alpha=500, most_beta=500).learn(lesson)
    assert baseline.merit(*merit.call_args.args)[0] <= 6


@pytest.mark.parametrize(("recipe", "usual"), [(Probe(), "C = 100"), (Cache(), "alpha = 1.17, beta = 1")])
def test_no_shot_is_judged_by_its_own_fold(recipe, usual):
    for lesson in lesson_of(3), lesson_of(folds=torch.arange(12) % 3):  # one shot a class; a fold for each class
        assert recipe.learn(lesson).chosen == f"Nothing was chosen by the shots: {usual}."


@pytest.mark.parametrize("recipe", [Probe(), Cache(most_alpha=3)], ids=lambda recipe: recipe.recipe)
def test_names_without_shots_are_zero_shot(recipe):
    lesson, clouds, names = lesson_of(), boxes(6, 2)[0], ["lamp", "cube", "sofa", "rod"]
    got = asked(recipe, learned := recipe.learn(lesson), lesson, clouds, names).log()
    plain = lesson.encoder(clouds) @ lesson.towers.encode_text(names).T / recipe.temperature
    for new in 0, 2:
        leads = [each[:, new] - each[:, [1, 3]].amax(1) for each in (got, plain)]
        torch.testing.assert_close(*leads, atol=1e-3, rtol=0)
    own = asked(recipe, learned, lesson, clouds).log()
    torch.testing.assert_close(got[:, 1] - got[:, 3], own[:, 2] - own[:, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_sentences_laid_out_as_one_give_what_open_clip_gives_for_each(precision, error):
    towers, sentences = SmallTowers(), Prompt(text_tokens=2).sentences(["cup", "night_stand", "night", "cup"])
    assert sentences[1] == "x x cloud of a night stand."
    prompts = torch.randn(3, 2, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    ours, model = PromptedText(towers, sentences, precision)(prompts), towers.model()

    def overwritten(x, depth):
        return x.index_copy(1, torch.tensor([1, 2]), prompts[depth].expand(4, -1, -1))

    model.token_embedding.register_forward_hook(lambda _, given, x: overwritten(x, 0))
    for depth in 1, 2:
        model.transformer.resblocks[depth].register_forward_pre_hook(lambda _, given, d=depth: overwritten(given[0], d))
    theirs = model.encode_text(open_clip.tokenize(sentences), normalize=True)
    torch.testing.assert_close(ours, theirs, atol=error, rtol=0)
    gradients = [torch.autograd.grad(z[:, 0].sum(), prompts)[0] for z in (ours, theirs)]
    assert (gradients[0] - gradients[1]).norm() < 3 * error * gradients[1].norm()


def test_point_prompts_follow_the_patches_and_join_the_maximum():
    encoder, clouds = seeded_encoder(), boxes(1, 0)[0]
    tokens, positions = torch.randn(2, 4, 64), torch.randn(1, 4, 64)
    x, centers = features = encoder.below(clouds, 0)
    own = torch.cat([encoder.cls_position, encoder.position(centers)], dim=1)
    x = encoder.blocks[0](torch.cat([x + own, tokens[:1] + positions], dim=1))
    x = encoder.blocks[1](torch.cat([x[:, :9] + own, tokens[1:]], dim=1))
    x = encoder.norm(encoder.blocks[2](x + torch.cat([own, positions], dim=1)))
    plain = F.normalize(encoder.projection(torch.cat([x[:, 0], x[:, 1:].amax(1)], dim=1)), dim=1)
    prompted = prompt.PromptedPoints(encoder, {"points": tokens, "positions": positions})
    torch.testing.assert_close(prompted.above(features, 0), plain)


@pytest.mark.parametrize(("blocks", "depth"), [(6, 5), (12, 9), (18, 9)])
def test_depth_is_scaled_to_a_shallower_encoder(blocks, depth):
    learned = Prompt(epochs=0).learn(lesson_of(encoder=Quick(seeded_encoder(depth=blocks), "fp32")))
    assert learned.tensors["points"].shape == (depth, 4, 64) and learned.tensors["text"].shape == (3, 5, 32)


def test_point_prcs_agreement_is_the_published_formula():
    lesson, rows = lesson_of(), torch.arange(4)
    z, z_text = F.normalize(torch.randn(7, 512), dim=1).split([4, 3])
    frozen, frozen_text = lesson.encoder(lesson.shots.clouds[rows]), lesson.shots.z_text
    terms = PointPRC().terms(lesson, rows, lesson.encoder.below(lesson.shots.clouds[rows], 0), z, z_text)
    divergence = F.kl_div(
        (100 * z @ z_text.T).log_softmax(1), (100 * frozen @ frozen_text.T).softmax(1), reduction="sum"
    )
    plain = [F.cross_entropy(100 * z @ z_text.T, lesson.shots.labels[rows]), 10 * (z - frozen).abs().mean()]
    plain += [25 * (z_text - frozen_text).abs().mean(), divergence / (4 * 3)]
    torch.testing.assert_close([*terms.values()], plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "protocol", "planned", "run"),
    [(Prompt(), "base-to-new", 20, 20), (Prompt(), "all-classes", 50, 50), (PointPRC(), "all-classes", 50, 20)],
)
def test_the_schedule_and_the_ensemble(recipe, protocol, planned, run):
    rates, prompts = [], []

    def watched(count, optimizer, steps):
        for epoch in range(count):
            yield epoch
            rates.append(optimizer.param_groups[0]["lr"])
            prompts.append(optimizer.param_groups[0]["params"][0].detach().clone())

    kept = recipe.learn(lesson_of(3, epochs=watched, protocol=protocol)).tensors["points"]
    cosine = 0.0025 * (1 + torch.cos(torch.pi * torch.arange(run - 1.0) / planned)) / 2
    assert rates == pytest.approx([1e-5, *cosine.tolist()], rel=1e-4)
    weights = torch.exp(-((torch.arange(1.0, planned + 1) - 15) ** 2) / 2)
    average = torch.einsum("e,e...->...", (weights / weights.sum())[:run], torch.stack(prompts))
    torch.testing.assert_close(kept, average if isinstance(recipe, PointPRC) else prompts[-1], atol=1e-6, rtol=0)


@pytest.mark.parametrize("recipe", [Prompt(epochs=4), PointPRC(epochs=4, ensemble_mean=2)], ids=lambda r: r.recipe)
def test_a_killed_run_resumes_to_the_same_result(recipe, tmp_path, capsys):
    def killed(*arguments):
        for epoch in Journal(tmp_path / "progress.pt").epochs(*arguments):
            if epoch == 3:
                raise KeyboardInterrupt
            yield epoch

    with pytest.raises(KeyboardInterrupt):
        recipe.learn(lesson_of(epochs=killed))
    journals = Journal(tmp_path / "progress.pt"), Journal()
    resumed, whole = (recipe.learn(lesson_of(epochs=journal.epochs)).tensors for journal in journals)
    assert "Resuming after epoch 3" in capsys.readouterr().err
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert journals[0].results() == journals[1].results()


def test_prompts_refuse_another_kind_of_encoder():
    with pytest.raises(UserError, match="PointBERT"):
        Prompt().learn(lesson_of(encoder=Quick(Encoder(), "fp32")))


# As runs.


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    save_backbone(backbone := folder / "toy.safetensors", seeded_encoder(), SHAPE)
    shared = {"data": "demo", "backbone": str(backbone), "shots": 2, "points": 64, "split": "val", "out_root": folder}
    flags = RIVALS | {"paper": {"alpha": 0, "epochs": 1, "views": 1}}
    return {name: refine3d.train(RECIPES[name](**shared, **own)) for name, own in flags.items()}


def column(results, name):
    with Path(results["folder"], "predictions.csv").open() as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", RIVALS)
def test_it_shares_the_shots_and_the_zero_shot_column_with_the_paper(trained, name):
    assert trained[name]["setting"]["recipe"] == name and trained[name]["shots"] == trained["paper"]["shots"]
    for heading in "id", "zero_shot":
        assert column(trained[name], heading) == column(trained["paper"], heading)
    assert column(trained[name], "prediction") != column(trained[name], "zero_shot")


@pytest.mark.parametrize("name", RIVALS)
def test_a_loaded_run_answers_as_it_did_in_training(trained, name, tmp_path):
    again = refine3d.evaluate(refine3d.Evaluation(run=trained[name]["folder"], data="demo", split="val", out=tmp_path))
    for heading in "prediction", "confidence":
        assert column(again, heading) == column(trained[name], heading)


@pytest.mark.parametrize("name", RIVALS)
def test_a_saved_model_needs_the_text_tower_only_for_new_names(trained, name, tmp_path):
    clouds, labels = boxes(6, 0)
    names = [["rod", "Flat_disc", "cube"][label] for label in labels]
    model = refine3d.load(trained[name]["backbone"]).fit(list(clouds), names, recipe=name, points=64, **RIVALS[name])
    model.save(tmp_path)
    with mock.patch.object(SmallTowers, "build", side_effect=AssertionError("loaded")):
        assert refine3d.load(tmp_path).predict(list(clouds)) == model.predict(list(clouds))
    top = refine3d.load(tmp_path).predict(list(clouds[:1]), classes="flat disc,lamp")[0]["top"]
    assert {each["label"] for each in top} == {"lamp", "Flat_disc"}


def test_a_flag_that_would_do_nothing_is_refused(trained, cli):
    with pytest.raises(SystemExit, match="probe has no use for --epochs"):
        cli("train", "--data", "demo", "--recipe", "probe", "--epochs", "3")
    with pytest.raises(SystemExit, match="point-prc has no use for --test-views"):
        cli("eval", "--data", "demo", "--run", trained["point-prc"]["folder"], "--test-views", "5")


# The manual.


def example(heading):
    """The code under that heading, saved as a user would save it."""
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert not re.search(r"[. ]_[a-z]", code)
    Path("mine.py").write_text(code)
    return "mine.py"


def test_the_manuals_new_recipe(cli, capsys, monkeypatch):
    command = re.search(r"`python (mine\.py .*?)`", (ROOT / "docs/recipes.md").read_text(encoding="utf-8"))[1]
    monkeypatch.setattr(sys, "argv", [*command.split(), "--shots", "4", "--test-views", "1"])
    with mock.patch.dict(RECIPES):
        runpy.run_path(example("A new recipe"), run_name="__main__")
        results = json.loads((path := next(Path("runs").glob("*/results.json"))).read_text())
        assert results["accuracy"]["base"] > results["zero_shot"]["base"] + 30
        assert refine3d.load(path.parent).config.pull == 0.7
    assert "| mine |" in cli("report", "runs")
    with pytest.raises(UserError, match="no recipe 'mine'"):
        refine3d.load(path.parent)


def test_the_manuals_new_test_time_rule(cli):
    rule = runpy.run_path(example("A new test-time rule"), run_name="__main__")["ByEntropy"]
    assert "| ByEntropy |" in cli("report", "runs")
    model, clouds = refine3d.load(next(Path("runs").glob("*/"))), list(boxes(3, 0)[0])
    assert type(model.config) is rule
    model.config = replace(model.config, sharpness=1e4)
    weighted = model.predict(clouds)
    model.config = replace(model.config, sharpness=0)
    even = model.predict(clouds)
    model.config = refine3d.Recipe(aggregate="mean", top=5)
    means = [each["confidence"] for each in model.predict(clouds)]
    assert [each["confidence"] for each in even] == pytest.approx(means, abs=1e-4) and weighted != even
