"""How a set of shapes is treated alike: which way is up in them, and whether they stand on floors."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..terminal import progress, say
from .loading import Cloud, Source, prepare_all, suffix_of
from .orientation import ANY, AXES, CERTAIN, DIRECTIONS, LEVEL, USUAL, Handling, likeliest
from .sampling import direction

SURE = 4  # the compass favours a wrong axis by such log-odds for about one shape in 50


def prepare_every(sources: Sequence[Source], count: int, handling: Handling, signed: bool = False) -> list[Cloud]:
    """All of the clouds, or one error that names all that are bad."""
    return _checked(sources, _answers(sources, range(len(sources)), count, handling, signed))


def prepare_alike(
    sources: Sequence[Source], teaching: Sequence[int], count: int, given: Handling, labels: Sequence[object] = ()
) -> tuple[list[Cloud], Handling]:
    """The signed clouds, and the handling that gives the same of each again.

    Only those at `teaching` have a say, and none if `given` is a run's. `labels` are the classes of all the sources.
    """
    if not teaching or given.axes or given.floors is not None:
        return prepare_every(sources, count, given, signed=True), given
    first = _answers(sources, range(len(sources)) if given.up else teaching, count, given, signed=True)
    seen = {place: (suffix_of(sources[place]), each) for place, each in first.items() if isinstance(each, Cloud)}
    shots = [seen[place] for place in teaching if place in seen]
    floors = [(labels[place] if len(labels) else None, seen[place][1].floor) for place in teaching if place in seen]
    tilted = 2 * sum(floor is not None and np.abs(floor).max() < LEVEL for _, floor in floors) > len(floors)
    agreed = replace(given, floors=(tilted and given.up != "any") or _on_floors(floors))
    if shots and given.up is None:
        agreed = replace(agreed, axes=_axes(shots), floor_says="up" if tilted else "tilt")
    elif given.up and given.up != "any":  # it was said of these files, so it binds no later one that declares its own
        denied = {suffix for suffix, cloud in seen.values() if cloud.declared not in (None, given.up)}
        agreed = replace(agreed, up=None, axes={ANY: given.up}, overruled=sorted(denied))

    done = {place: cloud for place, shape in seen.items() if (cloud := _settled(*shape, agreed))}
    rest = [place for place in range(len(sources)) if place not in done]
    clouds = _checked(sources, done | _answers(sources, rest, count, agreed, signed=True))
    voted = [(labels[place], clouds[place]) for place in teaching if len(labels) and clouds[place].reason == "shots"]
    if given.up is None and _toppled(voted):
        say(
            "The shots may disagree on the up axis: many lie on their side beside others of their class. "
            "If so, save them all with one axis up, or give --up any."
        )
    return clouds, agreed


def _answers(
    sources: Sequence[Source], places: Sequence[int], count: int, handling: Handling, signed: bool
) -> dict[int, Cloud | UserError]:
    answers = prepare_all([sources[place] for place in places], count, handling, signed)
    return dict(zip(places, progress(answers, "reading", total=len(places), unit="file"), strict=True))


def _checked(sources: Sequence[Source], answers: dict[int, Cloud | UserError]) -> list[Cloud]:
    problems = [
        f"\n  {answer}" if isinstance(sources[place], Path) else f"\n  array {place}: {answer}"
        for place, answer in answers.items()
        if isinstance(answer, UserError)
    ]
    if problems:
        remedy = "Mend or move them, or list the others in a table"
        raise UserError(f"Cannot use {len(problems)} of the files. {remedy}:{''.join(sorted(problems))}")
    return [answer for place in range(len(sources)) if isinstance(answer := answers[place], Cloud)]


def _on_floors(shots: list[tuple[object, np.ndarray | None]]) -> bool:
    """Whether most stand on one, and it is not what sets some classes apart, as a saucer does."""
    standing = [label for label, floor in shots if floor is not None]
    sizes = Counter(label for label, _ in shots)
    never = sum(size for label, size in sizes.items() if size > 2 and label not in standing)
    return 2 * len(standing) > len(shots) > 5 * never


def _axes(shots: list[tuple[str, Cloud]]) -> dict[str, str]:
    """Formats with the same habit vote together, or else each by itself. Files that still disagree get no axis."""
    shots = [(suffix, cloud) for suffix, cloud in shots if not cloud.declared] or shots
    axes = {}
    for suffix in sorted({suffix for suffix, _ in shots}):
        kin = [cloud for other, cloud in shots if USUAL.get(other) == USUAL.get(suffix)]
        axes[suffix] = _vote(kin, suffix) or _vote([cloud for other, cloud in shots if other == suffix], suffix)
    if len(found := set(axes.values())) == 1 and (axis := found.pop()):
        return {ANY: axis}
    ways = ", ".join(f"{axis or 'guessed one by one'} in {suffix or 'arrays'}" for suffix, axis in axes.items())
    say(f"The shots disagree on the up axis, so it is {ways}. Give --up if they share one, or --up any.")
    return {suffix: axis for suffix, axis in axes.items() if axis}


def _vote(clouds: list[Cloud], suffix: str) -> str | None:
    """The likeliest of the axes that they chose, unless more are sure of another than the compass's slips explain."""
    votes = np.stack([_ballot(cloud) for cloud in clouds])
    chosen = [AXES.index(cloud.up) for cloud in clouds]
    axis, _ = likeliest(np.where(np.isin(range(len(AXES)), chosen), votes.sum(axis=0), -np.inf), suffix)
    against = votes[range(len(clouds)), chosen] - votes[:, AXES.index(axis)] > SURE
    return axis if against.sum() <= 1 + len(clouds) / 16 else None


def _toppled(shots: list[tuple[object, Cloud]]) -> bool:
    """Whether many fellows of a class differ in height, each being as wide as the other is high.

    That shows a mix of axes even in shapes of which the compass can make nothing.
    """
    classes = defaultdict(list)
    for label, cloud in shots:
        classes[label].append((spread := cloud.points[:, :3].std(axis=0)) / np.linalg.norm(spread))
    toppled, pairs = 0, 0
    for spreads in (np.array(each[:64]) for each in classes.values()):
        x, up, z = np.abs(spreads.T[:, :, None] - spreads[:, 1])  # of one shape, against the height of another
        toppled += np.sum((up > 0.13) & (np.maximum(across := np.minimum(x, z), across.T) < up / 3))
        pairs += len(up) * (len(up) - 1)
    return bool(toppled > 10 + 0.13 * pairs)


def _ballot(cloud: Cloud) -> np.ndarray:
    if cloud.evidence is not None:
        return cloud.evidence
    return CERTAIN * (DIRECTIONS @ (direction(cloud.up) if cloud.floor is None else cloud.floor)).clip(0)


def _settled(suffix: str, cloud: Cloud, agreed: Handling) -> Cloud | None:
    """What `agreed` makes of the same file, where that is known without reading it again."""
    up, reason = agreed.axis_of(suffix, cloud.declared)
    if agreed.floors != (cloud.floor is not None) or up not in (None, cloud.up):
        return None
    return replace(cloud, unsure=False, reason=reason, evidence=None) if up and not agreed.floors else cloud


def summary(clouds: Sequence[Cloud]) -> str:
    axes = Counter("by a floor" if cloud.reason == "floor" else cloud.up for cloud in clouds).most_common()
    line = f"Up axis: {', '.join(f'{up} for {count:,}' for up, count in axes)}. "
    line += f"Stray and floor points removed: {sum(cloud.removed for cloud in clouds):,}. "
    return line + f"NaN rows dropped: {sum(cloud.dropped for cloud in clouds):,}."
