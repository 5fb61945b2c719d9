"""The clouds of a user's own shapes: all read before any training, stood up alike, and each shape counted once."""

from collections.abc import Sequence

import numpy as np

from ..clouds import Cloud, Handling, agreement, signatures_of, twins
from ..clouds.strays import distinct
from ..errors import UserError
from ..terminal import say
from .listing import Entry, Listing

SIZE = "If all files are in one unit, add --use-size."


class OwnFiles:
    """`sized` says whether shapes that differ only in size are different shapes."""

    def __init__(self, listing: Listing, points: int, given: Handling, sized: bool) -> None:
        self.listing = listing
        entries = sorted(listing.entries, key=lambda entry: ("train", "val", "test").index(entry.split))
        teaching = [place for place, entry in enumerate(entries) if entry.split == "train"]
        sources, labels = [entry.source for entry in entries], [entry.label for entry in entries]
        clouds, self.handling = agreement.prepare_alike(sources, teaching, points, given, labels)
        say(f"Read {len(clouds):,} shapes from {listing.name}. {agreement.summary(clouds)}")
        signatures = signatures_of(clouds)
        copies = self._copies(entries, signatures, sized)
        if not sized:
            self._hint_at_size(np.array(labels), twins.fields(signatures))
        self.shapes = [shape for place, shape in enumerate(zip(entries, clouds, strict=True)) if place not in copies]

    def _copies(self, entries: list[Entry], signatures: np.ndarray, sized: bool) -> set[int]:
        """Of several copies of a shape, the first stays: in train if one is there."""
        from scipy.cluster.hierarchy import DisjointSet

        labels, radii = [entry.label for entry in entries], twins.fields(signatures)["radius"]
        shapes = DisjointSet(range(len(entries)))
        for a, b in twins.pairs(signatures, signatures, sized, [labels, labels]):
            if labels[a] != labels[b]:
                both = f"{entries[a].id} and {entries[b].id} in {self.listing.name} are one shape in two classes"
                scaled = abs(np.log(radii[a] / radii[b])) > 0.03 and not sized
                raise UserError(f"{both}, at two sizes. {SIZE} Or remove one." if scaled else f"{both}. Remove one.")
            shapes.merge(a, b)
        copies = sorted((copy, first) for first, *rest in map(sorted, shapes.subsets()) for copy in rest)
        for copy, first in copies[:1]:
            such = f"such as {entries[copy].id}, a copy of {entries[first].id}"
            say(f"Left out {len(copies):,} copies of other shapes, {such}.")
        return {copy for copy, _ in copies}

    def _hint_at_size(self, labels: np.ndarray, rows: np.ndarray) -> None:
        """Name two classes of one form, if all of one are larger than all of the other."""
        classes = {self.listing.classes[label]: rows[labels == label] for label in np.unique(labels)}
        names, members = list(classes), list(classes.values())
        forms = np.stack([some["form"].mean(0) for some in members])
        for a, b in twins.nearest(forms, forms):
            if abs(forms[a] - forms[b]).mean() < 0.04 and members[a]["radius"].min() > 1.1 * members[b]["radius"].max():
                return say(f"{names[b]!r} and {names[a]!r} differ in little but size. {SIZE}")

    def dense(self, entries: list[Entry], count: int) -> list[np.ndarray]:
        clouds = agreement.prepare_every([entry.source for entry in entries], count, self.handling)
        return [distinct(cloud.points[:, :3].astype(float))[0] for cloud in clouds]


def copies_of(signatures: np.ndarray, clouds: list[Cloud], sized: bool, kinds: Sequence[Sequence] = ()) -> set[int]:
    """The places of the clouds that are copies of a run's shots, whose signatures it stored.

    With `kinds`, the class of each cloud and that of each shot, a mirror image in another class is no copy.
    """
    return {place for place, _ in twins.pairs(signatures_of(clouds), signatures, sized, kinds)}
