import math
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from refine3d.harness.data.datasets import open_dataset
from refine3d.harness.errors import UserError
from refine3d.harness.hub import fetch_file
from tests import stand_in_data as toy
from tests.conftest import ROOT
from tests.stand_in_hub import serve

PRC, CACHE = "auniquesun/Point-PRC", "auniquesun/Point-Cache"
WEIGHTS = "pretrained-weights/ulip-2/point-encoder/pointbert_ulip2.pt"


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    repos = toy.write_repos(tmp_path_factory.mktemp("repos"))
    (repos[PRC] / WEIGHTS).parent.mkdir(parents=True)
    (repos[PRC] / WEIGHTS).write_bytes(b"weights")
    return repos


@pytest.fixture
def hub(repos):
    with serve(dict(repos)) as hub:
        yield hub


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """A data root that does not exist, and an empty cache."""
    monkeypatch.setenv("REFINE3D_CACHE", str(tmp_path / "cache"))
    return tmp_path / "data"


def clouds(name, root):
    split = open_dataset(name, root, 64).split("test")
    return split.read(range(len(split)))


def original(name, repos):
    return clouds(name, repos[CACHE if name == "lvis" else PRC])


def opening(name, root):
    return f"import refine3d.harness.data.datasets as d; d.open_dataset({name!r}, {str(root)!r}, 64).split('test')"


def fetched(hub):
    return sorted(Path(path).name for path in hub.downloaded)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("sonn_pb", ["test_files.txt", "test_objectdataset_augmentedrot_scale75.h5", "val_files.txt", "valid.h5"]),
        ("sonn_bg_11", ["test_files.txt", "test_objectdataset.h5", "val_files.txt", "valid.h5"]),
        (
            "shapenet",
            ["shape_names.txt", "shape_names_with_rowid.txt", "test0.h5", "test_files.txt", "val0.h5", "val_files.txt"],
        ),
        ("modelnet_c_jitter", ["jitter_2.h5"]),
        ("omni3d", ["pcd_1024.ply"] * 10),
        ("lvis", ["objaverse_lvis.zip"]),
    ],
)
def test_a_test_fetches_no_training_files_and_only_once(hub, repos, root, capsys, name, files):
    open_dataset(name, root, 64)
    expected = original(name, repos)
    assert not hub.requests
    first = clouds(name, root)
    assert sorted(first.tolist()) == sorted(expected.tolist())
    assert fetched(hub) == files and "B) to " in capsys.readouterr().err
    hub.requests.clear()
    assert torch.equal(clouds(name, root), first) and not hub.requests


@pytest.mark.parametrize("wrapped", [False, True])
def test_training_fetches_what_it_reads_and_lists_no_other_data_set(hub, repos, root, tmp_path, wrapped):
    folder = "new-3ddg-benchmarks/xset/sim2real/modelnet_11"
    hub.repos[PRC] = tmp_path / "repo"
    shutil.copytree(repos[PRC] / folder, hub.repos[PRC] / folder / ("inner" if wrapped else ""))
    whole, split = (open_dataset("mn11", place, 64).split("train") for place in (repos[PRC], root))
    assert split.ids == whole.ids and torch.equal(split.labels, whole.labels) and len(split) == 22
    assert not any("/train/" in path for path in hub.downloaded)

    hub.downloaded.clear()
    assert torch.equal(split.read([20, 3, 3]), whole.read([20, 3, 3]))
    assert sorted("/".join(path.split("/")[-3:]) for path in hub.downloaded) == [split.ids[3], split.ids[20]]
    assert torch.equal(split.read(range(22)), whole.read(range(22))) and len(hub.downloaded) == 22
    assert set(hub.listed) == {f"{PRC}/{folder}"}


def test_shots_that_were_read_need_no_network_and_others_say_what_to_do(hub, root, tmp_path):
    def read(*indices):
        return open_dataset("mn11", root, 64).split("train").read(indices)

    first = read(0, 5)
    for file in (tmp_path / "cache").glob("hub/**/bed/train/*.npy"):
        file.write_bytes(b"cut short")
    assert torch.equal(read(0, 5), first)
    hub.requests.clear()
    hub.status = 403
    assert torch.equal(read(0, 5), first) and not hub.requests
    with pytest.raises(UserError, match=r"put the folder .*modelnet_11 of .* under --data-root"):
        read(6)


def test_runs_side_by_side_ask_for_each_file_once(hub, root):
    """The lock is a file's, so it treats threads as it does processes."""
    together = threading.Barrier(4)

    def read(_):
        together.wait()
        return open_dataset("mn11", root, 64).split("train").read(range(22))

    with ThreadPoolExecutor(4) as pool:
        assert all(len(each) == 22 for each in pool.map(read, range(4)))
    asked = [request for request in hub.requests if "/resolve/" in request or "/tree/" in request]
    assert len(set(asked)) == len(asked) > 44


def test_ctrl_c_does_not_wait_out_a_rate_limit(hub, root):
    hub.limit = 12
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + opening("mn11", root)
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert any("Rate limited" in line for line in child.stderr)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=30)[1]
        finally:
            child.kill()
    hub.limit = math.inf
    assert len(clouds("mn11", root))


def test_files_already_in_the_cache_are_not_fetched(hub, repos, root, tmp_path):
    shutil.copytree(repos[PRC], tmp_path / "cache/hub" / PRC)
    assert fetch_file(PRC, "pointbert_ulip2.pt", root).read_bytes() == b"weights" and not hub.requests
    assert torch.equal(clouds("sonn_pb", root), original("sonn_pb", repos)) and not hub.downloaded


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"[")])
@pytest.mark.parametrize(
    ("name", "entry", "again"),
    [
        ("sonn_bg", "hub/**/valid.h5", ["valid.h5"]),
        ("sonn_bg", "hub/**/.listings/*", []),
        ("lvis", "hub/**/*.zip", ["objaverse_lvis.zip"]),
        ("lvis", "unpacked/**/*.npy", []),
        ("lvis", "unpacked/*.json", []),
    ],
)
def test_a_damaged_cache_is_repaired(hub, root, tmp_path, name, entry, again, damage):
    first = clouds(name, root)
    hub.downloaded.clear()
    damage(next((tmp_path / "cache").glob(entry)))
    assert torch.equal(clouds(name, root), first) and fetched(hub) == again


def test_damage_that_keeps_the_size_is_named_and_the_remedy_works(hub, root, tmp_path):
    first = clouds("sonn_bg", root)
    [file] = (tmp_path / "cache").rglob("test_objectdataset.h5")
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(UserError, match=f"{file}.*Delete it"):
        clouds("sonn_bg", root)
    file.unlink()
    assert torch.equal(clouds("sonn_bg", root), first)


@pytest.mark.parametrize(
    ("name", "archive", "kind", "packed"),
    [
        ("sonn_pb", "base2new/scanobjectnn", "zip", "base2new/scanobjectnn"),
        ("sonn_pb", "base2new/scanobjectnn/hardest", "gztar", "base2new/scanobjectnn/hardest"),
        ("pointda_m", "xset/pointda/PointDA_data", "tar", "xset/pointda"),
        ("omni3d", "xset/dg/omniobject3d/1024", "zip", "xset/dg/omniobject3d/1024"),
    ],
)
@pytest.mark.parametrize("wrapped", [True, False])
def test_a_folder_may_be_an_archive(hub, repos, root, tmp_path, name, archive, kind, packed, wrapped):
    source = repos[PRC] / "new-3ddg-benchmarks" / packed
    hub.repos[PRC] = tmp_path / "repo"
    inside = (source.parent, source.name) if wrapped else (source,)
    shutil.make_archive(hub.repos[PRC] / "new-3ddg-benchmarks" / archive, kind, *inside)
    assert torch.equal(clouds(name, root), original(name, repos))


def test_an_archive_cannot_write_outside_its_place(hub, repos, root, tmp_path):
    source, folder = repos[PRC] / "new-3ddg-benchmarks/base2new/scanobjectnn/obj_bg", root / "base2new/scanobjectnn"
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "obj_bg.zip", "w") as archive:
        archive.writestr("../../../escaped", "")
        for file in source.iterdir():
            archive.write(file, file.name)
    with tarfile.open(folder / "hardest.tar", "w") as archive:
        archive.add(source / "test_files.txt", "../../../escaped")
    assert torch.equal(clouds("sonn_bg", root), original("sonn_bg", repos))
    with pytest.raises(UserError, match=r"hardest\.tar"):
        clouds("sonn_pb", root)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("trouble", [401, 403, 404, "refused", "offline"])
def test_without_the_hub_the_message_says_what_to_put_where(hub, root, trouble):
    with pytest.MonkeyPatch.context() as patch:
        if trouble == "refused":
            hub.shutdown()
            hub.server_close()
        patch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
        hub.status, start = trouble, time.monotonic()
        with pytest.raises(UserError, match=f"scanobjectnn/hardest of .*{PRC} at {root}/base2new/scanobjectnn/hardest"):
            clouds("sonn_pb", root)
        with pytest.raises(UserError, match=f"Put pointbert_ulip2.pt from .*{PRC} in {root}/checkpoints"):
            fetch_file(PRC, "pointbert_ulip2.pt", root)
        assert time.monotonic() - start < 15


def test_what_the_hub_lacks_is_named(hub, root, tmp_path):
    hub.repos[PRC] = tmp_path / "repo"
    toy.write_modelnet_c(hub.repos[PRC] / "new-3ddg-benchmarks")
    next(hub.repos[PRC].rglob("scale_2.h5")).unlink()
    (hub.repos[PRC] / "unrelated.zip").write_bytes(b"large")
    with pytest.raises(UserError, match=r"has no .*scale_2\.h5\. Put"):
        clouds("modelnet_c_scale", root)
    with pytest.raises(UserError, match=r"shapenetcorev2/\*\. Put"):
        clouds("shapenet", root)
    with pytest.raises(UserError, match=r"slip\.pt\. Put"):
        fetch_file(PRC, "slip.pt", root)
    assert not hub.downloaded


def test_a_rearranged_repository_is_listed_again(hub, root, tmp_path):
    hub.repos[PRC] = top = tmp_path / "repo"
    (top / "old").mkdir(parents=True)
    for name in "a.pt", "b.pt":
        (top / "old" / name).write_text(name)
    fetch_file(PRC, "a.pt", root)
    (top / "old").rename(top / "new")
    assert fetch_file(PRC, "b.pt", root).read_text() == "b.pt"


@pytest.mark.parametrize("under", ["pretrained-weights/ulip-2", "pretrained-weights/wrong/hint", "", "wrong"])
def test_a_checkpoint_is_found_from_the_hint_upwards(hub, root, under):
    assert fetch_file(PRC, f"{under}/pointbert_ulip2.pt", root).read_bytes() == b"weights"
    assert "weights" not in under or all("pretrained-weights" in path for path in hub.listed)
    hub.requests.clear()
    assert fetch_file(PRC, "pointbert_ulip2.pt", root).read_bytes() == b"weights"
    (root / "checkpoints/ulip").mkdir(parents=True)
    (root / "checkpoints/ulip/pointbert_ulip2.pt").write_bytes(b"mine")
    assert fetch_file(PRC, "pointbert_ulip2.pt", root).read_bytes() == b"mine"
    assert not hub.requests


def test_a_killed_download_and_one_beside_it_leave_a_whole_data_set_and_nothing_else(hub, repos, root, tmp_path):
    halfway, carry_on = threading.Event(), threading.Event()

    def stall(path):
        if path.endswith(".h5") and not halfway.is_set():
            halfway.set()
            carry_on.wait(60)

    hub.midway = stall
    with subprocess.Popen([sys.executable, "-c", opening("sonn_pb", root)], cwd=ROOT) as child:
        try:
            assert halfway.wait(120) and list(tmp_path.rglob("*.incomplete"))
            threading.Timer(0.5, child.kill).start()
            assert torch.equal(clouds("sonn_pb", root), original("sonn_pb", repos))
        finally:
            child.kill()
            carry_on.set()
    assert child.returncode and not list(tmp_path.rglob("*.incomplete"))
