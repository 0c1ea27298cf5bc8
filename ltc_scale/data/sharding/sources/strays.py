"""Telling the lists and tables that make up a data set from those that lie beside it: backups, unions and notes."""

import os
from collections import Counter, defaultdict
from functools import cache
from itertools import chain
from pathlib import Path

from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.names import loose_key, names_no_domain, parse_name
from ltc_scale.data.sharding.repeats import Identities
from ltc_scale.data.sharding.sources.listing import Listing
from ltc_scale.data.sharding.sources.tree import Tree
from ltc_scale.errors import UserError
from ltc_scale.text import name_key, some

COMPLETE = 0.9
"""Beside labelled domains, a table that names less of a bare folder than this may be a sample of the target."""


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

    def covers_most(self, listings: list[Listing], tops: set[str], share: float = 0.5) -> bool:
        named = set().union(*(self.files(listing) for listing in listings if self.tops(listing) & tops))
        return len(named) > share * sum(self.tree.image_counts[top] for top in tops)

    def by_folder(self, listings: list[Listing], top: str) -> dict[str, tuple[int, int]]:
        """For each folder of images in `top`, how many of them the listings name, and how many it holds."""
        named, counts = set().union(*map(self.files, listings)), defaultdict(list)
        for file in self.tree.images({top}, by_suffix=True):
            counts[file.path.rpartition("/")[0]].append(self.identities.of(file) in named)
        return {folder: (sum(found), len(found)) for folder, found in counts.items()}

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
    return _without_notes(list(filter(set(kept).__contains__, listings)), coverage)


def _without_notes(listings: list[Listing], coverage: Coverage) -> list[Listing]:
    """A few scattered images of a domain with class folders are a note on it, unless every such domain has its list."""
    classed = coverage.tree.with_class_folders
    by_top = {top: [each for each in listings if top in coverage.tops(each)] for top in classed}
    if len(classed) > 1 and all(len(_labels_in(top, found)) > 1 for top, found in by_top.items()):
        return listings
    noted = {top for top, found in by_top.items() if found and not _is_selection(found, top, coverage)}
    return [each for each in listings if not (coverage.tops(each) and coverage.tops(each) <= noted)]


def _labels_in(top: str, listings: list[Listing]) -> set[str]:
    return {
        label
        for each in listings
        for file, label in zip(each.files, each.labels, strict=True)
        if label and (each.domain or top in file.path.split("/"))
    }


def _is_selection(listings: list[Listing], top: str, coverage: Coverage) -> bool:
    """Whether they choose a domain's images: a split, most of them, some classes whole, or some of every class."""
    if any(each.split != "all" and not each.variant for each in listings):
        return True
    counts = coverage.by_folder(listings, top).values()
    named, in_their_folders = sum(count for count, _ in counts), sum(total for count, total in counts if count)
    if 2 * named > coverage.tree.image_counts[top]:
        return True
    has_every_class = all(count for count, _ in counts) and not any(each.variant for each in listings)
    return len(_labels_in(top, listings)) > 1 and (2 * named > in_their_folders or has_every_class)


def has_usual_name(table: Path, tree: Tree) -> bool:
    """As `labels.csv`, `train.csv` and `lab_test.csv` have, and `labels - Copy.csv` has not."""
    stem, _, variant = parse_name(table.stem.removesuffix("_labels"))
    return names_no_domain(variant) and (not stem or loose_key(stem) in map(loose_key, [*tree.tops, table.parent.name]))


def wanted_tables(tables: list[list[Listing]], others: list[Listing], coverage: Coverage) -> list[Listing]:
    """Of those that may as well be an old copy, a model's answers or a few of the target's labels."""
    kept: list[Listing] = []
    has_labels = coverage.tree.with_class_folders or any(any(each.labels) for each in others)
    for is_usual in (True, False):
        peers = [table for table in tables if has_usual_name(table[0].source, coverage.tree) == is_usual]
        peers = [table for table in peers if not all(coverage.mostly_in(each, [*others, *kept]) for each in table)]
        together = [*others, *kept, *chain(*peers)]
        whole = [table for table in peers if coverage.covers_most(together, coverage.tops_of(table))]
        if has_labels:
            peers = [table for table in whole if _adds_to_folders(table, together, coverage, is_usual)]
        elif whole or kept:
            peers = [table for table in peers if table in whole or len(coverage.tops_of(table)) > 1]
        _refuse_rivals(peers, coverage)
        kept += chain(*peers)
    return kept


def _adds_to_folders(table: list[Listing], together: list[Listing], coverage: Coverage, is_usual: bool) -> bool:
    """Whether it has what folders do not tell: any labels, a test split, or classes that cut across the folders."""
    tops = coverage.tops_of(table)
    if not tops <= coverage.tree.with_class_folders:
        return is_usual and coverage.covers_most(together, tops, COMPLETE)
    pairs = {
        (file.path.rpartition("/")[0], label)
        for each in table
        for file, label in zip(each.files, each.labels, strict=True)
        if label
    }
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs}
    names = {name_key(name) for folder in folders for name in folder.split("/")}
    if len(pairs) >= 1.5 * len(folders) > 0 and names.isdisjoint(map(name_key, labels)):
        if not is_usual:
            raise UserError(
                f"The classes may be the folders, or the labels in {table[0].source}: {some(sorted(labels), 4)}. For "
                f"its labels, name it labels{table[0].source.suffix}. For the folders, move it out."
            )
        return True
    return is_usual and any(each.split in ("val", "test") and coverage.tops(each) & tops for each in together)


def _refuse_rivals(tables: list[list[Listing]], coverage: Coverage) -> None:
    """Two tables that label the same images differently, where neither name says which is meant."""
    labels: dict[int, tuple[str, Listing]] = {}
    for listing in chain(*tables) if len(tables) > 1 else ():
        for file, label in zip(listing.files, listing.labels, strict=True):
            if not label:
                continue
            earlier, other = labels.setdefault(coverage.identities.of(file), (label, listing))
            if earlier != label and other.source != listing.source and other.split == listing.split:
                raise UserError(
                    f"{other.source} and {listing.source} label the same images: {file.path} is '{earlier}' in one "
                    f"and '{label}' in the other. Move one of them out."
                )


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
    """Whether it is named for a domain that has no folder."""
    if not listing.is_named or not listing.domain:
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
