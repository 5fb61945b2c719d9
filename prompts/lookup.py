"""The sentences that describe each class."""

import json
from collections.abc import Sequence
from pathlib import Path


def class_prompts(classes: Sequence[str], shipped: str | None, source: str = "shipped") -> list[list[str]]:
    known = (
        json.loads(Path(__file__).with_name(f"{shipped}.json").read_bytes()) if shipped and source == "shipped" else {}
    )
    return [known.get(name) or [f"A 3D point cloud of a {name.replace('_', ' ')}"] for name in classes]
