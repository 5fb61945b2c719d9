"""How a set of shapes is treated alike: which way is up in them, and whether they stand on floors."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..terminal import progress
from . import orientation
from .loading import Cloud, Source, prepare_all
from .orientation import Handling


def prepare_every(sources: Sequence[Source], count: int, handling: Handling, signed: bool = False) -> list[Cloud]:
    """All of the clouds, or one error that names all that are bad."""
    answers = list(progress(prepare_all(sources, count, handling, signed), "reading", total=len(sources), unit="file"))
    problems = [
        f"\n  {answer}" if isinstance(source, Path) else f"\n  array {place}: {answer}"
        for place, (source, answer) in enumerate(zip(sources, answers, strict=True))
        if isinstance(answer, UserError)
    ]
    if problems:
        raise UserError(f"Cannot use {len(problems)} of the files. Mend or remove:{''.join(sorted(problems))}")
    return [answer for answer in answers if isinstance(answer, Cloud)]


def prepare_alike(
    sources: Sequence[Source], teaching: Sequence[int], count: int, given: Handling
) -> tuple[list[Cloud], Handling]:
    """The signed clouds, and what treats later files as they were treated. Only those at `teaching` have a say."""
    clouds = prepare_every(sources, count, given, signed=True)
    suffixes = [source.suffix.lower() if isinstance(source, Path) else "" for source in sources]
    agreed = _agreed(clouds, suffixes, teaching or range(len(clouds)), given)
    again = [
        place
        for place, cloud in enumerate(clouds)
        if (cloud.reason == "shape" and cloud.up != agreed.axes[suffixes[place]])
        or (agreed.floors and not (cloud.floor or given.floors))
    ]
    for place, cloud in zip(again, prepare_every([sources[p] for p in again], count, agreed, True), strict=True):
        clouds[place] = cloud
    return clouds, _for_later([(suffixes[place], clouds[place]) for place in teaching], agreed)


def _agreed(clouds: list[Cloud], suffixes: list[str], teaching: Sequence[int], given: Handling) -> Handling:
    votes = defaultdict(list)
    for place in teaching:
        cloud, habit = clouds[place], orientation.USUAL.get(suffixes[place])
        sure = orientation.HINT * (np.array(orientation.AXES) == cloud.up)
        votes[habit].append(sure if cloud.evidence is None else cloud.evidence)
    everyone = [vote for group in votes.values() for vote in group]
    axes = {each: orientation.likeliest(votes.get(orientation.USUAL.get(each), everyone), each) for each in {*suffixes}}
    floors = given.floors or 2 * sum(clouds[place].floor for place in teaching) > len(teaching)
    return replace(given, axes=given.axes if orientation.ANY in given.axes else {**axes, **given.axes}, floors=floors)


def _for_later(shots: list[tuple[str, Cloud]], agreed: Handling) -> Handling:
    if agreed.up or not shots:
        return replace(agreed, axes={})
    free = [(suffix, cloud) for suffix, cloud in shots if cloud.reason != "floor"]
    axes = Counter(cloud.up for _, cloud in free or shots)
    if len(axes) > 1 and free:
        return replace(agreed, axes={suffix: cloud.up for suffix, cloud in free})
    up = axes.most_common(1)[0][0]
    stated = all(cloud.reason == "stated" for _, cloud in shots)
    return replace(agreed, up=up if stated else None, axes={} if stated else {orientation.ANY: up})


def summary(clouds: Sequence[Cloud]) -> str:
    axes = Counter("by a floor" if cloud.reason == "floor" else cloud.up for cloud in clouds).most_common()
    line = f"Up axis: {', '.join(f'{up} for {count:,}' for up, count in axes)}. "
    line += f"Stray and floor points removed: {sum(cloud.removed for cloud in clouds):,}. "
    return line + f"NaN rows dropped: {sum(cloud.dropped for cloud in clouds):,}."
