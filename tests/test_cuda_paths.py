"""What only a GPU machine would run, without one: the choice of device, and the whole method on fake CUDA tensors."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import refine3d
from refine3d import UserError
from refine3d.harness import devices, replay
from refine3d.harness.devices import pick
from refine3d.harness.quick import Quick
from tests.commands import ROOT
from tests.stand_in_model import SMALL, load_state, save_checkpoint, sphere, ulip_state


@contextmanager
def unusable_gpu(failure):
    real = torch.ones

    def ones(*shape, **options):
        if str(options.get("device")).startswith("cuda"):
            raise RuntimeError(failure)
        return real(*shape, **options)

    with mock.patch("torch.cuda.device_count", return_value=1), mock.patch("torch.ones", ones):
        yield


@pytest.mark.parametrize(
    "failure",
    [
        "CUDA error: no kernel image is available for execution on the device",
        "The NVIDIA driver on your system is too old",
    ],
)
def test_a_gpu_that_cannot_compute_is_named_with_the_remedy(failure, capsys):
    with unusable_gpu(failure):
        assert pick().type == "cpu"
        with pytest.raises(UserError, match=rf"{failure}.*update the driver.*2\.14"):
            pick("cuda")
    assert f"'cuda:0': {failure}. This torch" in capsys.readouterr().err


def test_an_unusable_gpu_stops_a_released_backbone_unless_the_cpu_is_named(tmp_path, monkeypatch):
    save_checkpoint(ulip_state(**SMALL), tmp_path / "checkpoints/pointbert_ulip2.pt")
    monkeypatch.setattr(devices, "pick", pick)  # the real one
    with unusable_gpu("no kernel image is available"):
        with pytest.raises(UserError, match=r"no kernel image.*--device cpu"):
            refine3d.load("ulip2", data_root=tmp_path)
        assert refine3d.load("ulip2", data_root=tmp_path, device="cpu").backbone.device.type == "cpu"
        assert refine3d.load("tiny").backbone.device.type == "cpu"


def test_a_chunk_follows_the_cards_memory():
    """A step is 512 views, and a value in the widest activation stands for about 8 bytes."""
    encoder, chunks = refine3d.PointBERT(3, 512, 32, 128, 384, 1, 512).requires_grad_(False), {}
    for gigabytes in 4, 80:
        card = SimpleNamespace(total_memory=gigabytes * 10**9)
        with mock.patch("torch.cuda.get_device_properties", return_value=card):
            values = devices.chunk_values(torch.device("cuda"))
        with (
            mock.patch.object(devices, "chunk_values", return_value=values),
            mock.patch.object(encoder, "below", side_effect=lambda clouds, _: (clouds,)) as below,
        ):
            Quick(encoder, "fp32").below(torch.zeros(512, 32, 3), 0)
        chunks[gigabytes] = [len(call.args[0]) for call in below.call_args_list]
    assert chunks[80] == [512] and sum(chunks[4]) == 512 and 8 * encoder.widest * max(chunks[4]) <= 4e9 / 8


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it runs the recorded operators again on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls += [] if func.is_view else [(func, args, kwargs or {}, result)]
        return result

    def replay(self):
        self.replays += 1
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def test_a_replayed_graph_follows_new_clouds_and_new_weights(monkeypatch):
    graph, model = Graph(), load_state(ulip_state(**SMALL), 8)
    monkeypatch.setattr(replay, "use_triton", lambda _: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    clouds = [sphere(2, 64, seed) for seed in range(5)]
    assert_close([model.encode_points(each) for each in clouds], [model.encoder(each) for each in clouds])
    model.encoder.blocks[11].fc1.weight.data.neg_()
    assert_close(model.encode_points(clouds[0]), model.encoder(clouds[0]))
    assert graph.replays == 4

    model.encoder.norm.register_forward_hook(lambda *given: -given[2])  # which a recording would skip
    assert_close(model.encode_points(clouds[0]), model.encoder(clouds[0]))
    assert graph.replays == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the real GPU")
@pytest.mark.parametrize("capability", ["9", "7"])
def test_training_and_testing_stay_on_the_gpu_under_autocast(capability, tmp_path):
    command = [sys.executable, "-m", "tests.fake_cuda", capability, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert {"9": "torch.bfloat16", "7": "torch.float16"}[capability] in done.stdout
