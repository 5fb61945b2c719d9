"""Run folders: what they hold, and that nothing in them is lost."""

import csv
import dataclasses
import errno
import json
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import refine3d
from refine3d import UserError
from refine3d.harness import runs, storage
from refine3d.harness.backbones import towers, weights
from refine3d.harness.cli import command
from tests.commands import COMMAND, QUICK, QUICK_DEMO, ROOT, run
from tests.stand_in_model import cheap_towers, sphere
from tests.test_folders import make
from tests.test_plus import hook


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def contents(folder):
    return {name: (Path(folder) / name).read_bytes() for name in ("tuned.safetensors", "predictions.csv")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "demo"
    command([*QUICK_DEMO, "--out", str(folder)])
    return folder


def test_the_demo_learns_with_no_download(cli):
    with mock.patch.object(towers.Towers, "build", side_effect=AssertionError("CLIP was loaded")):
        assert "backbone small" in cli(*QUICK_DEMO, "--backbone", "small", "--split", "val")
        flags = "--views", "4", "--views-once", "--split", "val"
        output = cli("train", "--data", "demo", *flags, "--out", "run")
    saved = results("run")
    assert saved["accuracy"]["base"] >= saved["zero_shot"]["base"] + 10
    assert "demo, base-to-new, backbone tiny" in output and f"{saved['accuracy']['hm']:.2f}" in output


def test_a_folder_holds_what_the_manual_says(finished):
    saved = results(finished)
    assert {path.name for path in finished.glob("[!.]*")} == {
        *contents(finished),
        "results.json",
        "summary.png",
        "classes.safetensors",
        "learned.safetensors",
        "method.py",
    }
    tuned, last = storage.read_tensors(finished / "tuned.safetensors")[0], len(refine3d.load("tiny").encoder.blocks) - 1
    assert {tuple(key.split(".")[:2]) for key in tuned} == {("blocks", str(last))}
    assert len(saved["shots"]["indices"]) == 10 and saved["format"] == 3
    with (finished / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    base, new = (
        100 * sum(row["label"] == row["prediction"] for row in rows if row["part"] == part) / 150
        for part in ("base", "new")
    )
    assert saved["accuracy"] == pytest.approx({"base": base, "new": new, "hm": 2 * base * new / (base + new)})


def test_eval_repeats_the_figures_of_train(finished, cli):
    cli("eval", "--data", "demo", "--run", finished, "--out", "tuned")
    cli("eval", "--data", "demo", "--test-views", "1", "--out", "untuned")
    assert results("tuned")["accuracy"] == results(finished)["accuracy"]
    assert results("untuned")["accuracy"] == results(finished)["zero_shot"]


def test_a_run_trained_with_one_prompt_can_be_tested_with_seven(finished, cli):
    cli(*QUICK_DEMO, "--prompts-per-class", "1", "--out", "one")
    cli("eval", "--data", "demo", "--run", "one", "--prompts-per-class", "7", "--out", "seven")
    assert results("seven")["zero_shot"] == results(finished)["zero_shot"] != results("one")["zero_shot"]
    assert results("seven")["setting"]["trained_prompts_per_class"] == 1


def test_a_finished_run_is_skipped_and_never_overwritten(finished, cli):
    before = {path: path.read_bytes() for path in finished.glob("[!.]*")}
    assert "zero-shot" in cli(*QUICK_DEMO, "--out", finished)
    for other in [*QUICK_DEMO, "--seed", "2"], ["eval", "--data", "demo", "--run", finished]:
        with pytest.raises(SystemExit, match="holds a run with other settings"):
            cli(*other, "--out", finished)
    assert before == {path: path.read_bytes() for path in finished.glob("[!.]*")}


def test_a_run_killed_again_and_again_ends_with_the_same_result(tmp_path):
    command, folder = [*COMMAND, *QUICK_DEMO, "--epochs", "30", "--out"], tmp_path / "killed"
    run(*command, tmp_path / "whole")
    for sign in "progress.pt", "tuned.safetensors":  # while it trains, and while it writes its results
        with subprocess.Popen([*command, folder], stderr=subprocess.DEVNULL) as process:
            while not (folder / sign).exists() and process.poll() is None:
                time.sleep(0.005)
            process.kill()
        assert not (folder / "results.json").exists()
    with pytest.raises(UserError, match="unfinished"):
        refine3d.load(folder)
    assert "Resuming after epoch 30" in subprocess.run([*command, folder], capture_output=True, text=True).stderr
    assert contents(folder) == contents(tmp_path / "whole")
    assert results(folder)["losses"] == results(tmp_path / "whole")["losses"]


class Killed(Exception):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoGroups(refine3d.Config):
    def optimizer(self, parameters):
        return torch.optim.SGD([{"params": parameters[:5]}, {"params": parameters[5:], "lr": 0.02}], self.lr, 0.9)


@pytest.mark.parametrize("damaged", [False, True])
def test_resuming_takes_only_the_steps_that_are_left_for_every_parameter_group(tmp_path, damaged):
    config = TwoGroups(data="demo", shots=2, views=2, epochs=4, test_views=1, split="val", code="unchanged")
    refine3d.train(dataclasses.replace(config, out=tmp_path / "whole"))
    config, rates = dataclasses.replace(config, out=tmp_path / "killed"), []

    def watch(optimizer, *_):
        rates.append([group["lr"] for group in optimizer.param_groups])
        if len(rates) == 3:
            raise Killed

    with register_optimizer_step_pre_hook(watch):
        with pytest.raises(Killed):
            refine3d.train(config)
        if damaged:
            content = bytearray((config.out / "progress.pt").read_bytes())
            content[len(content) // 3] ^= 0x40
            (config.out / "progress.pt").write_bytes(content)
        refine3d.train(config)
    assert rates[2] == pytest.approx([0.0025 / 2, 0.02 / 2]) and len(rates) == 3 + (4 if damaged else 2)
    assert contents(config.out) == contents(tmp_path / "whole")


def everything(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


FILES = ["results.json", "predictions.csv", "summary.png", "method.py"]
FILES += [f"{name}.safetensors" for name in ("tuned", "learned", "classes")]


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    """A run that is quick to make again, and its command."""
    top = tmp_path_factory.mktemp("brief")
    make(top / "shapes", *(f"{split}/{name}/{k}.npy" for split in ("train", "test") for name in "ab" for k in "01"))
    flags = ["train", "--data", str(top / "shapes"), "--backbone", "tiny", "--up", "y", *QUICK]
    with cheap_towers():
        command([*flags, "--out", str(top / "run")])
    return top / "run", flags


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        *((file, None) for file in FILES),
        *((file, lambda old: old[:-4] + b"oops") for file in FILES),
        ("results.json", lambda old: old.replace(b'"tested": 2', b'"tested": 3')),
        ("results.json", lambda old: old.replace(b'"checksum"', b'"checksun"')),
        ("results.json", lambda old: old.replace(b'"identity": "', b'"identity": "0')),
    ],
)
def test_train_makes_a_damaged_or_missing_file_again_and_keeps_what_was_there(brief, cli, cheap, file, damage):
    path = shutil.copytree(brief[0], Path("run")) / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = everything("run")
    cli(*brief[1], "--out", "run")
    (kept,) = Path("run/earlier").iterdir()
    assert everything(kept) == before != everything(brief[0])
    assert everything("run") | {"results.json": 0} == everything(brief[0]) | {"results.json": 0}
    assert results("run")["classes"] == results(brief[0])["classes"] and refine3d.load("run").known
    assert "| plus |" in cli("report", "run")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("method.py", "print('mine')"),
        ("predictions.csv", "a,b"),
        ("results.json", '{"accuracy": 1}'),
        ("results.json", '{"format": 1, "shots": 3}'),
        ("results.json", "[]"),
    ],
)
@pytest.mark.parametrize("name", ["train", "eval"])
def test_a_folder_with_a_users_own_file_is_refused_and_left_as_it_is(cli, name, file, content):
    Path("mine").mkdir()
    Path("mine", file).write_text(content)
    with pytest.raises(SystemExit, match=f"{file} of your own.*another --out"):
        cli(name, "--data", "demo", "--split", "val", "--out", "mine")
    assert {path.name: path.read_text() for path in Path("mine").iterdir()} == {file: content}


@pytest.mark.parametrize("damage", [lambda old: old[:130], lambda old: b"", lambda old: old[:-4] + b"\xff" * 4])
def test_a_damaged_embedding_is_computed_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("REFINE3D_CACHE", str(tmp_path))
    clip, encode = towers.openai_clip(torch.device("cpu")), mock.Mock(return_value=torch.tensor([[3.0, 4.0]]))
    for _ in range(2):
        clip._cached(["a cup"], encode, "prompts", "fp32")
    (entry,) = tmp_path.rglob("*.npy")
    entry.write_bytes(damage(entry.read_bytes()))
    assert clip._cached(["a cup"], encode, "prompts", "fp32")[0].tolist() == pytest.approx([0.6, 0.8])
    assert encode.call_count == 2


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space"), "disk is full at .*progress.pt"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried"), "GPU ran out"),
    ],
)
def test_a_full_disk_or_gpu_gets_one_message(cli, error, message):
    with mock.patch.object(Path, "write_bytes", side_effect=error), pytest.raises(SystemExit, match=message):
        cli(*QUICK_DEMO)


def test_running_out_of_ram_gets_one_message(cli):
    greedy = mock.patch.object(refine3d, "tune", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with greedy, pytest.raises(SystemExit, match=r"^error: This machine ran out of memory.*--batch-size"):
        cli(*QUICK_DEMO)


def test_a_reader_that_has_gone_costs_no_file(tmp_path):
    np.save(tmp_path / "cloud.npy", sphere(1, 200)[0])
    for arguments in [*QUICK_DEMO, "--out", "run"], ["embed", "cloud.npy", "--run", "run", "--out", "z.npy"]:
        with subprocess.Popen(
            [*COMMAND, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            process.stdout.close()
        assert process.returncode == 0
    assert np.load(tmp_path / "z.npy").shape == (1, 512)


def test_seeds_give_a_mean_and_folder_names_show_what_changed(cli):
    output = cli(*QUICK_DEMO, "--seeds", "1", "2", "--split", "val")
    folders = sorted(Path("runs").iterdir())
    assert all("views=2" in folder.name and f"seed{seed}" in folder.name for seed, folder in enumerate(folders, 1))
    first, second = (results(folder)["accuracy"]["base"] for folder in folders)
    assert f"base {(first + second) / 2:.2f} ± {abs(first - second) / 2:.2f}" in output


def test_two_processes_share_an_empty_cache(tmp_path, monkeypatch):
    """With --up z no render is shipped, so both write the same new files."""
    monkeypatch.setenv("REFINE3D_CACHE", str(tmp_path / "cache"))
    command = [*COMMAND, *QUICK_DEMO, "--shots", "1", "--up", "z", "--out"]
    processes = [subprocess.Popen([*command, tmp_path / name]) for name in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert sorted(path.suffix for path in (tmp_path / "cache").rglob("*.*")) == [".npy"] * 5 + [".png"] * 5


def test_two_runs_cannot_write_one_folder(tmp_path, cli):
    from filelock import FileLock

    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.lock"), pytest.raises(SystemExit, match="Another process"):
        cli(*QUICK_DEMO, "--out", "run")


def test_a_cache_key_follows_the_content_and_the_towers():
    from PIL import Image

    clip, other = towers.openai_clip("cpu"), towers.Towers("ViT-B-16", "laion", "cpu")
    black, dotted = Image.new("L", (8, 8)), Image.new("L", (8, 8))
    dotted.putpixel((3, 3), 1)
    assert len({each.key(item) for each in (clip, other) for item in ("a cup", "a cup.", black, dotted)}) == 8


def test_a_changed_prompt_file_makes_another_run(cli, cheap, tmp_path):
    for sentence in "a bed", "a cot":
        (tmp_path / "prompts.json").write_text(json.dumps({"bed": sentence}))
        cli("eval", "--data", "demo", "--test-views", "1", "--split", "val", "--prompts", "prompts.json")
    assert len(list(tmp_path.glob("runs/*"))) == 2


def test_a_run_refuses_another_backbone(finished, tmp_path):
    state, metadata = storage.read_tensors(weights.BUNDLED["tiny"])
    storage.write_tensors(tmp_path / "same.safetensors", state, **metadata)
    storage.write_tensors(tmp_path / "other.safetensors", state | {"cls_token": state["cls_token"] + 0.1}, **metadata)
    assert refine3d.load(finished, backbone=str(tmp_path / "same.safetensors")).taught
    with pytest.raises(UserError, match="tuned from other weights"):
        refine3d.load(finished, backbone=str(tmp_path / "other.safetensors"))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("results.json", b'{"format": 99}', "later ReFine3D"),
        ("results.json", b"{", "damaged"),
        ("tuned.safetensors", b"", "Cannot read"),
        ("tuned.safetensors", b"\x02\0\0\0\0\0\0\0{}", "not the file that this run wrote"),
    ],
)
def test_a_damaged_run_is_named(finished, tmp_path, file, content, message):
    (shutil.copytree(finished, tmp_path / "run") / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        refine3d.load(tmp_path / "run")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    storage.write_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"), storage.atomic(tmp_path / "file") as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shots", "0"], "--shots cannot be 0"),
        (["--lr", "nan"], "--lr cannot be nan"),
        (["--lr", "1e30"], "stopped being finite"),
        (["--device", "cuda:99"], "cannot use device"),
        (["--data", "nowhere"], "neither a folder, a table nor a data set"),
        (["--recipe", "plus", "--use-size"], "no real size"),
        (["--prompts", "none.json"], "No prompt file"),
    ],
)
def test_an_impossible_setting_gets_one_message(cli, flags, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", "--data", "demo", *QUICK, *flags)


def test_a_run_of_format_1_opens_whole(cli):
    """tests/format1 is never written again: it stands for what users have stored."""
    folder = ROOT / "tests/format1"
    model = refine3d.load(folder)
    assert not torch.allclose(*(each.encode_points(sphere(1, 1024)) for each in (model, refine3d.load("tiny"))))
    cli("eval", "--data", "demo", "--run", folder, "--precision", "fp32", "--out", "again")
    assert results("again")["accuracy"] == pytest.approx(runs.read_results(folder)["accuracy"], abs=0.4)
    (answer,) = model.predict([sphere(1, 1024)[0] * torch.tensor([1, 0.1, 9])])
    assert (answer["up"], answer["unknown"]) == ("y", False) and answer["label"] in model.classes
    shutil.copytree(folder, "runs/old")
    assert f"{results(folder)['accuracy']['base']:.2f}" in cli("report", "runs")


def test_the_command_of_a_run_of_format_1_keeps_it_and_trains_again(cli):
    shutil.copytree(ROOT / "tests/format1", "run")
    cli(*QUICK_DEMO, "--backbone", "tiny", "--recipe", "plus", "--out", "run")
    (kept,) = Path("run/earlier").iterdir()
    assert contents(kept) == contents(ROOT / "tests/format1") and results("run")["format"] == 3


def test_a_run_of_format_2_opens_whole_with_an_empty_cache(cli):
    """tests/format2 is never written again either. It was tuned with --use-size on such rods and discs."""
    with mock.patch.object(towers.Towers, "key", None):
        model = refine3d.load(ROOT / "tests/format2", device="cpu")
        shapes = sphere(2, 300, seed=99) * torch.tensor([[0.2, 0.2, 3], [1, 1, 0.1]])[:, None]
        answers = model.predict([*shapes, sphere(1, 300)[0].sign() + sphere(1, 300)[0] / 9])
    assert [(each["label"], each["up"]) for each in answers[:2]] == [("rod", "z"), ("disc", "z")]
    assert (
        answers[2]["unknown"] and "head.size" in model.learned.tensors and model.known["signatures"].shape == (12, 15)
    )


def test_a_run_of_format_3_opens_whole_with_an_empty_cache():
    """Nor is tests/format3. It was fitted with --use-size to such hooks, and chose their principal axes."""
    with mock.patch.object(towers.Towers, "key", None):
        model = refine3d.load(ROOT / "tests/format3", device="cpu")
        answers = model.predict([hook(1, 50), hook(-1, 51), 3 * hook(1, 52)])
    assert [(each["label"], each["up"]) for each in answers[:2]] == [("left hook", "any"), ("right hook", "any")]
    assert [each["confidence"] for each in answers[:2]] == pytest.approx([0.998, 0.895], abs=0.01)
    assert [each["unknown"] for each in answers] == [False, False, True]


@pytest.mark.parametrize("number", [1, 2])
def test_a_run_of_an_earlier_format_is_saved_whole(number, tmp_path):
    stored, shapes = refine3d.load(ROOT / f"tests/format{number}"), sphere(3, 200)
    stored.save(tmp_path)
    assert results(tmp_path)["format"] == 3 and refine3d.load(tmp_path).predict(shapes) == stored.predict(shapes)


@pytest.mark.parametrize("up", ["z", "any"])
def test_the_axis_of_a_users_files_does_not_apply_to_a_benchmark(tmp_path, cheap, up):
    refine3d.load("tiny").fit(sphere(2, 100), ["cup", "pot"], up=up, epochs=0).save(tmp_path / "run")
    options = {"data": "demo", "split": "val", "protocol": "all-classes", "test_views": 1, "out_root": tmp_path}
    tuned, bare = (refine3d.evaluate(refine3d.Evaluation(**options, run=run)) for run in (tmp_path / "run", None))
    assert (tuned["hashes"]["data"], tuned["zero_shot"]) == (bare["hashes"]["data"], bare["zero_shot"])
