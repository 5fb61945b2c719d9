"""Released checkpoints: their towers, their odd contents, and the download of the paper's own command."""

import dataclasses
import json
import os
import zipfile
from collections import defaultdict, deque
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import refine3d
from refine3d import UserError
from refine3d.harness.backbones import checkpoints
from tests import stand_in_data
from tests.stand_in_hub import serve
from tests.stand_in_model import SMALL, save_checkpoint, ulip_state
from tests.test_device import error

REPO = "auniquesun/Point-PRC"


def test_towers_match_ulips_own_code(shared, seeded_state, tmp_path):
    expected, path = np.load(shared / "parity/expected.npz"), save_checkpoint(seeded_state("xyz"), tmp_path / "all.pt")
    model = refine3d.load(path, precision="fp32")
    assert error(model.encode_text(expected["prompts"].tolist()), expected["embedding_text"]) < 2e-5
    assert error(model.encode_image(list(map(Image.fromarray, expected["images"]))), expected["embedding_image"]) < 2e-5
    path.unlink()


def test_the_papers_command_downloads_what_it_needs_and_then_works_offline(seeded_state, cli, tmp_path, monkeypatch):
    repos = {REPO: tmp_path / "hub"}
    stand_in_data.write_scanobjectnn(repos[REPO] / "new-3ddg-benchmarks")
    weights = repos[REPO] / "pretrained-weights"
    save_checkpoint(ulip_state(**SMALL), weights / "ulip-2/point-encoder/pointbert_ulip2.pt")
    slip = {key: value for key, value in seeded_state("xyz").items() if "point_enc" not in key and "pc_" not in key}
    slip["module.image_mlp.layer1.weight"] = torch.zeros(4, 4)
    save_checkpoint(slip, weights / "ulip/image-text-encoder/slip_base_100ep.pt")
    monkeypatch.setenv("REFINE3D_CACHE", str(tmp_path / "cache"))

    shape = checkpoints.shape_of  # 8 patches and not 512, or the 20 epochs would take minutes
    with mock.patch.object(checkpoints, "shape_of", lambda *given: shape(*given) | {"groups": 8}), serve(repos) as hub:
        output = cli("train", "--data", "sonn_pb", "--shots", "16")
        fetched = sorted(path.rpartition("/")[2] for path in hub.downloaded)
        hub.status = 403
        assert cli("train", "--data", "sonn_pb", "--shots", "16") == output

    assert {"pointbert_ulip2.pt", "slip_base_100ep.pt", "trainminusval.h5"} <= set(fetched)
    assert len(set(fetched)) == len(fetched) and not any("obj_" in path for path in hub.downloaded)
    assert "sonn_pb, base-to-new, backbone ulip2" in output and "in the paper" not in output
    results = json.loads(next(tmp_path.glob("runs/*/results.json")).read_text())
    assert len(results["losses"]) == 20 and set(results["accuracy"]) == {"base", "new", "hm"}
    for file in tmp_path.rglob("slip_base_100ep.pt"):
        file.unlink()


def test_without_a_hub_it_says_which_file_to_put_where(tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE3D_CACHE", str(tmp_path / "cache"))
    with serve({}) as hub, pytest.raises(UserError, match=r"Put pointbert_ulip2\.pt from .*Point-PRC in .*checkpoints"):
        hub.status = 403
        refine3d.load("ulip2", data_root=tmp_path)
    save_checkpoint(ulip_state(**SMALL), tmp_path / "checkpoints/pointbert_ulip2.pt")
    assert refine3d.load("ulip2", data_root=tmp_path).backbone.shape["width"] == 64


def test_variants_are_told_by_shape(tmp_path):
    path = save_checkpoint(ulip_state(6, depth=18, dim=1280, **SMALL), tmp_path / "any name.pt")
    assert b"numpy.core.multiarray" in zipfile.ZipFile(path).read("any name/data.pkl")
    model = refine3d.load(path)
    assert (model.encoder.channels, len(model.encoder.blocks)) == (6, 18)
    assert model.backbone.towers.architecture == "ViT-bigG-14" and model.backbone.points == 10_000


def without(state, part):
    return {key: value for key, value in state.items() if part not in key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: without(state, "pc_projection"), "no point encoder that is aligned"),
        (lambda state: without(state, "running_var"), "running_var"),
        (lambda state: without(state, "blocks.11."), "blocks.11"),
        (lambda state: without(state, "first_conv"), "another point encoder"),
        (lambda state: state | {"module.point_encoder.extra": torch.zeros(1)}, "extra"),
        (lambda state: state | {"module.pc_projection": torch.zeros(128, 640)}, "640 dimensions"),
    ],
)
def test_a_wrong_checkpoint_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=rf"wrong\.pt.*{message}"):
        refine3d.load(save_checkpoint(change(ulip_state(**SMALL)), tmp_path / "wrong.pt"))


@pytest.mark.parametrize("kept", [0, 10, 5000])
def test_a_truncated_checkpoint_is_named(tmp_path, kept):
    path = save_checkpoint(ulip_state(**SMALL), tmp_path / "cut.pt")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cut\.pt is damaged"):
        refine3d.load(path)


@dataclasses.dataclass
class MakesFolder:
    path: str

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Options(dict):
    pass


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_no_pickled_object_stops_a_load_or_runs_code(tmp_path, zipped, protocol):
    harmless = [Path("a"), {1, 2}, Options(a=1), deque([1]), defaultdict(list, a=[]), np.ones(3), np.int32(1), print]
    harmless += [datetime.now(), torch.device("cpu"), torch.float16, torch.nn.Linear(2, 2).weight, Decimal(1), b"\xff"]
    state = ulip_state(**SMALL)
    saved = {"args": [*harmless, MakesFolder(str(tmp_path / "ran"))], "state_dict": state}
    torch.save(saved, tmp_path / "odd.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert refine3d.load(tmp_path / "odd.pt").backbone.state["norm.bias"].equal(state["module.point_encoder.norm.bias"])
    assert not (tmp_path / "ran").exists()


def test_a_torchscript_program_is_not_run(tmp_path):
    """torch no longer writes one, but knows it by this file in the archive."""
    torch.save({}, tmp_path / "program.pt")
    with zipfile.ZipFile(tmp_path / "program.pt", "a") as archive:
        archive.writestr("program/constants.pkl", b"")
    with pytest.raises(UserError, match="TorchScript"):
        refine3d.load(tmp_path / "program.pt")


def test_towers_are_merged_key_by_key_and_hashed_once(tmp_path):
    slip = {"module.ln_final.bias": torch.zeros(2), "module.ln_final.weight": torch.zeros(2)}
    save_checkpoint(slip, tmp_path / "slip_base_100ep.pt")
    path = save_checkpoint(ulip_state(**SMALL) | {"module.ln_final.bias": torch.ones(2)}, tmp_path / "points.pt")
    backbone = refine3d.load(path).backbone
    merged = {key: tensor.tolist() for key, tensor in backbone.towers.read().items()}
    assert merged == {"ln_final.bias": [1, 1], "ln_final.weight": [0, 0]}

    identity = backbone.identity
    with mock.patch("torch.Tensor.numpy", side_effect=AssertionError("hashed again")):
        assert refine3d.load(path).backbone.identity == identity
    save_checkpoint(slip | {"module.ln_final.weight": torch.ones(2)}, tmp_path / "slip_base_100ep.pt")
    assert refine3d.load(path).backbone.identity != identity


def test_an_unknown_backbone_is_never_replaced_by_another():
    with pytest.raises(UserError, match="'ulip3' is neither"):
        refine3d.load("ulip3")
