"""The clouds of a user's own folder: all read before any training, stood up alike, and each shape counted once."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..clouds import Cloud, Handling, orientation, prepare_all, signatures_of, twins
from ..clouds.strays import distinct
from ..errors import UserError
from ..terminal import progress, say
from .folders import ClassFolders


class OwnFiles:
    def __init__(self, top: Path, points: int, handling: Handling, sized: bool) -> None:
        self.folders, self.points, self.given = ClassFolders(top), points, handling
        self.sized = sized  # whether shapes that differ only in size are different shapes

    def labels(self, split: str) -> dict[str, int]:
        return {file: label for file, label in self.folders.labels.get(split, {}).items() if file in self.clouds}

    @cached_property
    def clouds(self) -> dict[str, Cloud]:
        """Of several copies of a shape, the first stays: in train if one is there."""
        again = [
            file
            for file, cloud in self._as_read.items()
            if (cloud.reason == "shape" and cloud.up != self._agreed.axes[_suffix(file)])
            or (self._agreed.floors and not (cloud.floor or self.given.floors))
        ]
        clouds = self._as_read | self._read(again, self.points, self._agreed)
        say(self._summary(list(clouds.values())))

        if copies := self._copies(clouds):
            copy, original = next(iter(copies.items()))
            say(f"Left out {len(copies):,} copies of other shapes, such as {copy}, a copy of {original}.")
        return {file: cloud for file, cloud in clouds.items() if file not in copies}

    def _copies(self, clouds: dict[str, Cloud]) -> dict[str, str]:
        """Each file that repeats an earlier one's shape, and that one."""
        files, signatures = list(clouds), signatures_of(clouds.values())
        labels = {file: label for split in self.folders.labels.values() for file, label in split.items()}
        copies = {files[b]: files[a] for a, b in twins.pairs(signatures, signatures, self.sized) if a < b}
        for copy, first in copies.items():
            if labels[copy] != labels[first]:
                raise UserError(f"{first} and {copy} in {self.folders.top} are one shape in two classes. Remove one.")
        return copies

    @cached_property
    def handling(self) -> Handling:
        """What treats later files as these were treated."""
        if self.given.up:
            return replace(self._agreed, axes={})
        clouds = {file: self.clouds[file] for file in self.labels("train")}
        free = [cloud for cloud in clouds.values() if cloud.reason != "floor"]
        axes = Counter(cloud.up for cloud in free or clouds.values())
        if len(axes) > 1 and free:
            return replace(
                self._agreed, axes={_suffix(file): c.up for file, c in clouds.items() if c.reason != "floor"}
            )
        up = axes.most_common(1)[0][0]
        stated = all(cloud.reason == "stated" for cloud in clouds.values())
        return replace(self._agreed, up=up if stated else None, axes={} if stated else {orientation.ANY: up})

    def dense(self, files: list[str], count: int) -> list[np.ndarray]:
        clouds = self._read(files, count, self._agreed, signed=False)
        return [distinct(clouds[file].points[:, :3].astype(float))[0] for file in files]

    @cached_property
    def _as_read(self) -> dict[str, Cloud]:
        files = [file for split in ("train", "val", "test") for file in self.folders.labels.get(split, ())]
        return self._read(files, self.points, self.given)

    @cached_property
    def _agreed(self) -> Handling:
        """Whether most files stand on a floor, and each suffix's axis. Formats with the same habit decide together."""
        teaching = self.folders.labels.get("train") or self._as_read
        votes = defaultdict(list)
        for file in teaching:
            cloud, habit = self._as_read[file], orientation.USUAL.get(_suffix(file))
            sure = orientation.HINT * (np.array(orientation.AXES) == cloud.up)
            votes[habit].append(sure if cloud.evidence is None else cloud.evidence)
        everyone = [vote for group in votes.values() for vote in group]
        axes = {
            suffix: orientation.likeliest(votes.get(orientation.USUAL.get(suffix), everyone), suffix)
            for suffix in set(map(_suffix, self._as_read))
        }
        floors = self.given.floors or 2 * sum(self._as_read[file].floor for file in teaching) > len(teaching)
        return replace(
            self.given,
            axes=self.given.axes if orientation.ANY in self.given.axes else {**axes, **self.given.axes},
            floors=floors,
        )

    def _read(self, files: list[str], count: int, handling: Handling, signed: bool = True) -> dict[str, Cloud]:
        each = prepare_all([self.folders.top / file for file in files], count, handling, signed)
        answers = list(progress(each, "reading", total=len(files), unit="file"))
        if problems := sorted(f"\n  {answer}" for answer in answers if isinstance(answer, UserError)):
            raise UserError(f"Cannot use {len(problems)} of the files. Mend or remove:{''.join(problems)}")
        return dict(zip(files, answers, strict=True))

    def _summary(self, clouds: list[Cloud]) -> str:
        axes = Counter("by a floor" if cloud.reason == "floor" else cloud.up for cloud in clouds).most_common()
        line = f"Read {len(clouds):,} shapes from {self.folders.top}. "
        line += f"Up axis: {', '.join(f'{up} for {count:,}' for up, count in axes)}. "
        line += f"Stray and floor points removed: {sum(cloud.removed for cloud in clouds):,}. "
        line += f"NaN rows dropped: {sum(cloud.dropped for cloud in clouds):,}."
        if skipped := [file for file in self.folders.files if file not in self.folders.shapes]:
            line += f" Skipped {len(skipped):,} in no class or of an unknown format, such as {skipped[0]}."
        return line


def _suffix(file: str) -> str:
    return Path(file).suffix.lower()
