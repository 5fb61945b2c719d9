"""The paper's figures, for the runs that repeat its experiments exactly."""

import csv
import json
from functools import cache
from pathlib import Path
from typing import Any

SCORES = ("base", "new", "hm", "all")
UNSTATED = {"peer_axes", "renderer", "precision"}


@cache
def _table() -> list[tuple[dict[str, Any], dict[str, float]]]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [(_setting(row), {name: float(row[name]) for name in SCORES if row[name]}) for row in rows]


def _setting(row: dict[str, str]) -> dict[str, Any]:
    setting = {name: row[name] for name in ("backbone", "trained_on", "data", "protocol") if row[name]}
    pairs = (change.split("=") for change in row["changes"].split())
    return setting | {name: json.loads(value) if value[0].isdigit() else value for name, value in pairs}


def figures(results: dict[str, Any]) -> dict[str, float] | None:
    """None unless backbone, data, protocol and every setting are the paper's. It leaves UNSTATED open."""
    setting = {key: value for key, value in results["setting"].items() if key.removeprefix("trained_") not in UNSTATED}
    if setting.pop("trained_protocol", setting["protocol"]) != setting["protocol"] or not results["official"]:
        return None
    if setting.get("trained_on") == setting["data"]:
        del setting["trained_on"]
    return next((scores for theirs, scores in _table() if theirs == setting), None)


def untuned(results: dict[str, Any]) -> float | None:
    """Point-PRC's zero-shot accuracy on all 40 ModelNet classes, with its own prompts: a check that weights loaded."""
    setting = results["setting"]
    if (setting["data"], setting["protocol"]) == ("modelnet40", "all-classes"):
        return {"ulip2": 71.23, "ulip": 56.16}.get(setting["backbone"])
    return None
