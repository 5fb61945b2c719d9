"""A reader that crashes costs only its own file, and the process that contains it is cheap and needs no set-up."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refine3d.harness.clouds import Handling, prepare, prepare_all, worker
from refine3d.harness.clouds.formats import read
from refine3d.harness.errors import UserError
from tests.conftest import ROOT

POINTS = np.random.default_rng(0).normal(size=(50, 3))


@pytest.fixture
def cloud(tmp_path):
    np.save(tmp_path / "cloud.npy", POINTS)
    return tmp_path / "cloud.npy"


@pytest.mark.parametrize("crash", ["import os; os.abort()", "import ctypes; ctypes.string_at(0)", "raise SystemExit"])
def test_a_crash_costs_only_its_own_file(cloud, crash):
    worker.call(
        exec, f"from refine3d.harness.clouds import formats; formats.READERS['.x'] = lambda _: exec({crash!r})", {}
    )
    cloud.with_suffix(".x").write_text("anything")
    with pytest.raises(UserError, match=r"cloud\.x: "):
        read(cloud.with_suffix(".x"))
    np.testing.assert_array_equal(read(cloud).points, POINTS)


def test_a_worker_that_ended_while_idle_costs_nothing(cloud):
    read(cloud)
    process = worker.IDLE[os.getpid()][-1]
    process.send_signal(signal.SIGTERM)
    process.wait()
    np.testing.assert_array_equal(read(cloud).points, POINTS)


def test_an_interrupted_call_leaves_no_answer_for_the_next(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "load", interrupt)
        worker.call(abs, -1)
    assert worker.call(abs, -2) == 2


def test_what_a_library_prints_does_not_spoil_the_answer():
    assert worker.call(os.write, 1, b"noise") == 5


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda number: worker.call(abs, -number), range(200))) == list(range(200))


def test_what_is_raised_there_is_raised_here():
    with pytest.raises(ZeroDivisionError):
        worker.call(divmod, 1, 0)


def test_many_sources_at_once_give_what_each_gives_alone(cloud):
    sources = [*np.random.default_rng(1).normal(size=(40, 60, 3)), cloud, cloud.with_name("gone.npy"), np.ones((50, 3))]
    *clouds, gone, flat = prepare_all(sources, 64, Handling())
    assert "gone.npy" in str(gone) and "no extent" in str(flat)
    for source, together in zip(sources, clouds, strict=False):
        np.testing.assert_array_equal(together.points, prepare(source, 64, Handling()).points)


def test_one_process_reads_every_file_and_has_no_torch(cloud, monkeypatch):
    first = worker.call(os.getpid)
    monkeypatch.chdir(cloud.parent)
    np.testing.assert_array_equal(read(cloud.name).points, POINTS)
    assert worker.call(os.getpid) == first != os.getpid()
    assert worker.call(eval, "'torch' in __import__('sys').modules") is False


def test_a_script_without_a_main_guard_runs_once(cloud):
    script = cloud.with_name("script.py")
    script.write_text(f"from refine3d.harness.clouds.formats import read\nprint(len(read({str(cloud)!r}).points))\n")
    result = subprocess.run([sys.executable, script], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert (result.stdout.split(), result.stderr) == ([b"50"], b"")
