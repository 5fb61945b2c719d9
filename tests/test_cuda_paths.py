"""What only a GPU machine would run, without one: the choice of device, and the whole method on fake CUDA tensors."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from refine3d import UserError
from refine3d.harness.devices import pick
from tests.commands import ROOT


@pytest.mark.parametrize(
    "failure",
    [
        "CUDA error: no kernel image is available for execution on the device",
        "The NVIDIA driver on your system is too old",
    ],
)
def test_a_gpu_that_cannot_compute_is_named_with_the_remedy(failure, capsys):
    def ones(*shape, device):
        if device.startswith("cuda"):
            raise RuntimeError(failure)
        return torch.zeros(shape)

    with mock.patch("torch.cuda.device_count", return_value=1), mock.patch("torch.ones", ones):
        assert pick().type == "cpu"
        with pytest.raises(UserError, match=f"{failure}.*update the driver"):
            pick("cuda")
    assert f"'cuda:0': {failure}. This torch" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the real GPU")
@pytest.mark.parametrize("capability", ["9", "7"])
def test_training_and_testing_stay_on_the_gpu_under_autocast(capability, tmp_path):
    command = [sys.executable, "-m", "tests.fake_cuda", capability, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert {"9": "torch.bfloat16", "7": "torch.float16"}[capability] in done.stdout
