"""Everything that needs a GPU, in one command: `python -m tests.gpu`. Needs only torch, Triton, NumPy and pytest.

Without a GPU it runs the same steps on the CPU at small sizes.
"""

import subprocess
import sys
import time
from pathlib import Path

import torch

CHECKS = "kernels", "fused_blocks", "device"


def main(pytest_options=()):
    on_gpu = torch.cuda.is_available()
    print("On the GPU." if on_gpu else "No GPU: trying the same steps on the CPU at small sizes.", flush=True)
    select = ["-k", "not interpreter", *pytest_options]
    size = ["--seconds", "0.5"] if on_gpu else ["--quick"]
    steps = {
        "checks": ["pytest", "-q", "-rs", *select, *(f"tests/test_{name}.py" for name in CHECKS)],
        "kernel benchmark": ["refine3d.kernels.benchmark", *size],
        "method benchmark": ["tests.benchmark", *size],
    }
    failed = []
    for name, module in steps.items():
        start = time.perf_counter()
        if subprocess.run([sys.executable, "-m", *module], cwd=Path(__file__).parent.parent).returncode:
            failed.append(name)
        print(f"\n{name}: {time.perf_counter() - start:.0f} s\n", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
