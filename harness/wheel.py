"""Build hook: a wheel holds refine3d.py as `refine3d/__init__.py`, with the folders inside that package.

An editable install copies nothing, so that edits to the checkout take effect.
"""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("demo", "harness", "kernels", "prompts", "renders")


class Layout(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["refine3d.py"] = "refine3d/__init__.py"
            build_data["force_include"].update({folder: f"refine3d/{folder}" for folder in FOLDERS})
