import os
import runpy
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parent.parent

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """The folder of public test files beside the checkout, or inside it."""
    folder = next((path for path in (ROOT.parent / "shared", ROOT / "shared") if path.is_dir()), None)
    if not folder:
        pytest.skip("needs the public test files in ../shared")
    return folder


@pytest.fixture(scope="session")
def seeded_state(shared):
    """The weights for which parity/expected.npz holds the outputs of ULIP's own code."""
    checkpoint = runpy.run_path(str(shared / "parity/stand_in.py"))["checkpoint"]
    return lambda layout: checkpoint(shared / f"parity/ulip_{layout}.tsv")["state_dict"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REFINE3D_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def auto_is_the_cpu():
    """So that a test means the same on a machine with a GPU. Those for the GPU name it."""
    from refine3d.harness import devices

    pick = devices.pick
    with mock.patch.object(devices, "pick", lambda name="auto", heavy=False: pick("cpu" if name == "auto" else name)):
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns its standard output."""
    from refine3d.harness.cli import command

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        command([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def cheap():
    from tests.stand_in_model import cheap_towers

    with cheap_towers():
        yield
