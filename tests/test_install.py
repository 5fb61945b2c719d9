"""Set-up, the wheel, and running with little installed."""

import os
import shutil
import sys
import zipfile

import pytest

from tests.commands import QUICK_DEMO, ROOT, run

HEAVY = "h5py huggingface_hub laspy matplotlib open_clip pandas PIL platformdirs safetensors scipy tqdm trimesh"


def hiding(folder, *modules):
    """An environment in which these modules cannot be imported, in child processes too."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({modules!r}))\n")
    return os.environ | {"PYTHONPATH": str(folder)}


def test_the_wheel_adds_one_name_and_runs_the_demo_without_triton(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # through the sdist
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"refine3d"}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    (site / "kernels").mkdir()  # Hugging Face has a package of this name
    (site / "kernels/__init__.py").write_text("raise SystemExit('the wrong kernels')")

    environment = hiding(site, "triton") | {"PYTHONDONTWRITEBYTECODE": "1"}
    before = {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    assert "zero-shot" in run(site / "bin/refine3d", *QUICK_DEMO, cwd=tmp_path, env=environment)
    program = "import glob, refine3d; refine3d.load(*glob.glob('runs/*')); print(refine3d.__file__)"
    assert run(sys.executable, "-c", program, cwd=tmp_path, env=environment).startswith(str(site))
    assert before == {path: path.stat().st_mtime_ns for path in site.rglob("*")}


def test_the_gpu_command_needs_only_torch_numpy_and_pytest(tmp_path):
    environment = hiding(tmp_path, *HEAVY.split(), "tyro", "hypothesis") | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": ""}
    output = run(sys.executable, "-m", "tests.gpu", "-k", "match_the_oracle", cwd=ROOT, env=environment)
    assert "2 passed" in output and "speed-up over bf16 baseline" in output and "20 epochs, views drawn once" in output


# Stands in for every Python and for uv. Files beside a copy say which version it is, and whether it has pip.
TOOL = r"""#!/bin/bash
here=${0%/*}
make() { mkdir -p "$1/bin" && cp "$0" "$1/bin/python" && echo "$2" >"$1/bin/version" && touch "$1/bin/pip"; }
echo "${0##*/} $*" >>"$CALLS"
case "${0##*/} $*" in
  "python -V") echo "Python $(<"$here/version").1" ;;
  "python -m ensurepip") touch "$here/pip" ;;
  "python -m pip install --quiet uv") cp "$0" "$here/uv" ;;
  "python -m pip "*) [ -e "$here/pip" ] ;;
  "python3 -m venv "*) [ ! -e .python-version ] && make "$3" 3.15 ;;  # as with pyenv, where that version is missing
  "python3.14 -m venv --clear .venv") rm -rf .venv && make .venv 3.14 ;;
  "uv venv --quiet --clear --seed --python 3.14 .venv") rm -rf .venv && make .venv 3.14 ;;
  *) exit 2 ;;
esac
"""


def put_tool(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(TOOL)
    path.chmod(0o755)


@pytest.mark.parametrize("tool", ["python3.14", "uv", "neither"])
@pytest.mark.parametrize("existing", [None, "3.11", "3.15", "3.14"])
def test_set_up_ends_in_the_right_python_and_installs_once(tmp_path, tool, existing):
    """An existing environment has no pip, as when uv has made it."""
    project, programs, scratch, calls = (tmp_path / name for name in ("my project", "bin", "scratch", "calls"))
    project.mkdir(), scratch.mkdir()
    for name in "run_all.sh", "pyproject.toml", ".python-version":
        shutil.copy(ROOT / name, project)
    for name in "python3", tool:
        put_tool(programs / name)
    for name in "bash", "cmp", "cp", "dirname", "mkdir", "mktemp", "rm", "touch":
        (programs / name).symlink_to(shutil.which(name))
    if existing:
        put_tool(project / ".venv/bin/python")
        (project / ".venv/bin/version").write_text(existing)
        (project / ".venv/old-library").touch()

    environment = {"PATH": str(programs), "CALLS": str(calls), "TMPDIR": str(scratch)}
    for _ in range(2):
        run("bash", project / "run_all.sh", "setup", env=environment)
    assert (project / ".venv/bin/version").read_text().strip() == "3.14"
    assert (project / ".venv/old-library").exists() == (existing == "3.14")
    assert calls.read_text().count("--editable") == 1
    assert ("install --quiet uv" in calls.read_text()) == (tool == "neither" and existing != "3.14")
    assert not list(scratch.iterdir())
