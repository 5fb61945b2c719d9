"""The wheel, and running with little installed."""

import os
import sys
import zipfile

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
