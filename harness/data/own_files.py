"""The clouds of a user's own shapes: all read before any training, stood up alike, and each shape counted once."""

import numpy as np

from ..clouds import Cloud, Handling, agreement, signatures_of, twins
from ..clouds.strays import distinct
from ..errors import UserError
from ..terminal import say
from .listing import Entry, Listing


class OwnFiles:
    """`sized` says whether shapes that differ only in size are different shapes."""

    def __init__(self, listing: Listing, points: int, given: Handling, sized: bool) -> None:
        self.listing = listing
        entries = sorted(listing.entries, key=lambda entry: ("train", "val", "test").index(entry.split))
        teaching = [place for place, entry in enumerate(entries) if entry.split == "train"]
        clouds, self.handling = agreement.prepare_alike([entry.source for entry in entries], teaching, points, given)
        say(f"Read {len(clouds):,} shapes from {listing.name}. {agreement.summary(clouds)}")
        copies = self._copies(entries, clouds, sized)
        self.shapes = [shape for place, shape in enumerate(zip(entries, clouds, strict=True)) if place not in copies]

    def _copies(self, entries: list[Entry], clouds: list[Cloud], sized: bool) -> set[int]:
        """Of several copies of a shape, the first stays: in train if one is there."""
        signatures = signatures_of(clouds)
        copies = {b: a for a, b in twins.pairs(signatures, signatures, sized) if a < b}
        pairs = [(entries[copy], entries[first]) for copy, first in copies.items()]
        for copy, first in pairs:
            if copy.label != first.label:
                where = self.listing.name
                raise UserError(f"{first.id} and {copy.id} in {where} are one shape in two classes. Remove one.")
        for copy, first in pairs[:1]:
            say(f"Left out {len(copies):,} copies of other shapes, such as {copy.id}, a copy of {first.id}.")
        return set(copies)

    def dense(self, entries: list[Entry], count: int) -> list[np.ndarray]:
        clouds = agreement.prepare_every([entry.source for entry in entries], count, self.handling)
        return [distinct(cloud.points[:, :3].astype(float))[0] for cloud in clouds]


def copies_of(signatures: np.ndarray, clouds: list[Cloud], sized: bool) -> set[int]:
    """The places of the clouds that are copies of a run's shots, whose signatures it stored."""
    return {place for place, _ in twins.pairs(signatures_of(clouds), signatures, sized)}
