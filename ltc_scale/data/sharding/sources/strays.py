"""Telling the lists that make up a data set from those that lie beside it: backups, unions and notes."""

import os
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.names import loose_key
from ltc_scale.data.sharding.repeats import Identities
from ltc_scale.data.sharding.sources.listing import Listing
from ltc_scale.data.sharding.sources.tree import Tree


class Coverage:
    """Which of a tree's images the listings name."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.identities = tree, Identities()
        self.files = cache(lambda listing: self.identities.of_all(listing.files))
        self.tops = cache(self._tops)
        """The top folders that a listing's images lie in."""

    def tops_of(self, listings: list[Listing]) -> set[str]:
        return set().union(*map(self.tops, listings))

    def mostly_in(self, listing: Listing, others: list[Listing]) -> bool:
        shared = set().union(*(self.files(listing) & self.files(other) for other in others))
        return 2 * len(shared) > len(self.files(listing))

    def covers_most(self, listings: list[Listing], tops: set[str]) -> bool:
        named = set().union(*(self.files(listing) for listing in listings if self.tops(listing) & tops))
        return 2 * len(named) > sum(self.tree.image_counts[top] for top in tops)

    def unlisted(self, listings: list[Listing], tops: set[str]) -> list[str]:
        listed = self.identities.of_all(file for listing in listings for file in listing.files)
        return [file.path for file in self.tree.images(tops, by_suffix=True) if self.identities.of(file) not in listed]

    def _tops(self, listing: Listing) -> set[str]:
        starts = {(file.folder, file.path.rpartition("/")[0]) for file in listing.files if isinstance(file, DiskFile)}
        folders = {self.identities.real_folder(*start) for start in starts}
        folders |= {os.path.abspath(start / inside) for start, inside in starts}  # noqa: PTH100 - links stay
        above = {str(parent) for folder in folders for parent in Path(folder, "image").parents}
        root = self.tree.root
        return {
            top
            for top in self.tree.tops
            if {self.identities.real_folder(root, top), str((root / top).absolute())} & above
        }


def without_strays(listings: list[Listing], coverage: Coverage) -> list[Listing]:
    """A list whose name is no folder's has to earn its place as a domain. Any listing that repeats another goes."""
    strangers = [listing for listing in listings if is_stranger(listing, coverage.tree)]
    kept = _without_repeats([listing for listing in listings if listing not in strangers], coverage)
    taken = {loose_key(listing.domain) for listing in kept if listing.domain}
    candidates = [
        listing
        for listing in strangers
        if taken.isdisjoint(map(loose_key, coverage.tops(listing)))
        and not coverage.mostly_in(listing, [*kept, *(other for other in strangers if _extends(listing, other))])
    ]
    kept += [listing for listing in candidates if _is_domain(listing, candidates, kept, coverage)]
    return list(filter(set(kept).__contains__, listings))


def _without_repeats(listings: list[Listing], coverage: Coverage) -> list[Listing]:
    """Of those that give the same files for a domain and split, the first stays. Those that name a domain lead."""
    counts = Counter((listing.domain, listing.split) for listing in listings)
    kept: list[Listing] = []
    seen: dict[tuple[str | None, str], set[int]] = defaultdict(set)
    for listing in sorted(listings, key=lambda each: not each.domain):
        own, any_domain = (listing.domain, listing.split), (None, listing.split)
        has_rivals = counts[own] > 1 or counts[any_domain]
        files = coverage.identities.of_all(listing.files) if has_rivals else set()
        if 2 * len(files & seen[own]) <= len(files):
            kept.append(listing)
            seen[own] |= files
            seen[any_domain] |= files
    return kept


def is_stranger(listing: Listing, tree: Tree) -> bool:
    """Whether it is a list named for a domain that has no folder."""
    if not listing.is_list or not listing.domain:
        return False
    *folders, _ = listing.files[0].path.split("/")
    with_images = [top for top in tree.tops if tree.image_counts[top]]
    # The last folder may be a class's.
    return loose_key(listing.domain) not in map(loose_key, [*with_images, *folders[:1], *folders[:-1]])


def _extends(listing: Listing, other: Listing) -> bool:
    """As `day_backup` does `day`."""
    name, shorter = (loose_key(str(each.domain)) for each in (listing, other))
    return name != shorter and shorter in name


def _is_domain(listing: Listing, strangers: list[Listing], others: list[Listing], coverage: Coverage) -> bool:
    """It is if such lists describe the whole source, or if it names most of a folder that has no labels of its own."""
    listings, tops, classed = [*strangers, *others], coverage.tops(listing), coverage.tree.with_class_folders
    describe_all = classed <= coverage.tops_of(listings) and any(any(each.labels) for each in listings)
    has_peers = len({each.domain for each in strangers}) > 1 and any(len(set(each.labels)) > 1 for each in strangers)
    if not tops or (describe_all and has_peers and len(tops) == 1):
        return True
    return (describe_all or tops.isdisjoint(classed)) and coverage.covers_most(listings, tops)
