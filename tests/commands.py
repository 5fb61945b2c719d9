"""The command line in a process of its own. As a script, this is `refine3d.py` with cheap towers and blank renders."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "refine3d.py")]
QUICK = ["--shots", "2", "--views", "2", "--epochs", "2", "--test-views", "1"]
QUICK_DEMO = ["train", "--data", "demo", *QUICK]


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


if __name__ == "__main__":
    sys.path[0] = str(ROOT)
    from refine3d.harness.cli import command
    from tests.stand_in_model import cheap_towers

    with (
        cheap_towers(),
        mock.patch("refine3d.renders.builtin.render", lambda cloud, _: cloud[:8].abs() / 2),
        mock.patch("refine3d.harness.runs.plots.run_summary"),
    ):
        command(sys.argv[2:])
