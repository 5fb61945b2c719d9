"""ReFine3D: regularised fine-tuning of a point-cloud/image/text model from a few labelled shapes."""

import sys
from pathlib import Path

# This file is also the package: the folders beside it are `refine3d.kernels` and so on.
__path__ = [str(Path(__file__).parent)]
sys.modules.setdefault("refine3d", sys.modules[__name__])
