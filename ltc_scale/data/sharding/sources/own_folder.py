"""A folder of the user's own: its lists and tables, and then the folders that none of them covers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.names import (
    LIST_FOLDERS,
    loose_key,
    names_no_domain,
    paired_folders,
    parse_name,
    shared_folders,
    split_named,
)
from ltc_scale.data.sharding.output import are_shard_files
from ltc_scale.data.sharding.sources.folders import add_folders
from ltc_scale.data.sharding.sources.listing import Listing, add_listings, holds_domains
from ltc_scale.data.sharding.sources.lists import (
    FoundList,
    ListedPaths,
    by_last_word,
    find_lists,
    listing_of,
    read_list,
)
from ltc_scale.data.sharding.sources.strays import Coverage, has_usual_name, is_stranger, wanted_tables, without_strays
from ltc_scale.data.sharding.sources.tables import TABLE_SUFFIXES, WITH_IMAGES, Table, read_table
from ltc_scale.data.sharding.sources.tables.columns import NotATableError
from ltc_scale.data.sharding.sources.tables.scratch import Scratch
from ltc_scale.data.sharding.sources.tables.spreadsheet import is_model_output
from ltc_scale.data.sharding.sources.tree import Folders, Tree
from ltc_scale.errors import UserError
from ltc_scale.images.finding import list_folder
from ltc_scale.text import some

_SHARD_NUMBER = re.compile(r"(-\d+|[_.]?\d{4,}|^\d+)(-of-\d+.*)?$")
_SURELY_COUNTS = re.compile(r"\D?(0+|0\d{3,}|\d+-of-.*)")
MAX_ILLUSTRATIONS = 10
"""So many images beside Parquet files or tars may be a read-me's pictures."""


def add_own_folder(catalogue: Catalogue, root: Path, image_folder: Path | None, scratch: Scratch) -> None:
    if are_shard_files([name for name, _ in list_folder(root)]):
        raise UserError(f"{root} holds shards already. Train on it with data.shards={root}.")
    tree = _unwrapped(Tree.of(root))
    images = Tree.of(image_folder) if image_folder else tree
    lists, unread = find_lists(tree)
    tables = list(_find_tables(tree, images.root))
    if image_folder and not (lists or tables):
        raise UserError(f"--from goes with a recipe, a table or lists, and {root} holds no lists. Leave it out.")

    coverage = Coverage(images)
    listings = [listing for found in lists for listing in _read_list(found, images, catalogue.notes)]
    listings += _read_tables(tables, listings, coverage, catalogue, scratch)
    listings = without_strays(listings, coverage)

    read = dict.fromkeys(listing.source for listing in listings)
    unread += [file for file in (*(found.file for found in lists), *(t.file for t, _ in tables)) if file not in read]
    if read:
        catalogue.notes.append(f"Read: {some([str(file.relative_to(tree.root)) for file in read], 12)}.")
    if unread:
        catalogue.notes.append(
            f"Not read: {some([str(file.relative_to(tree.root)) for file in unread], 12)}. To add a table, name it "
            "metadata, with its suffix. To use a folder of lists, give it as SOURCE, with --from DIR for the images."
        )
    if listings:
        _add_listed_and_other_folders(catalogue, listings, coverage)
    else:
        add_folders(catalogue, images.images())


def _unwrapped(tree: Tree) -> Tree:
    """The one folder inside, if an archive was unpacked into it with its lists or tables."""
    tables = [table.file.relative_to(tree.root).parts for table, is_sure in _find_tables(tree, tree.root) if is_sure]
    tops = {*(parts[0] for parts in tables), *tree.image_counts} if tables else set(tree.tops)
    if len(tops) != 1 or (top := tops.pop()) not in tree.tops or loose_key(top) in LIST_FOLDERS:
        return tree
    for _, name, place in find_lists(tree)[0]:
        is_domains_own = place == (top,) and name.split
        if place[:1] != (top,) or is_domains_own:
            return tree
    inside = _unwrapped(tree.inside(top))
    return inside if tables or find_lists(inside)[0] else tree


def _read_list(found: FoundList, images: Tree, notes: list[str]) -> list[Listing]:
    """Nothing if it has no part in the data set. The faults of a stray note among class folders stop nothing."""
    stem, split, _ = found.name
    try:
        listed = read_list(found.file)
        if _adds_nothing(found, listed, images):
            return []
        listing = listing_of(found, listed, [images.root, found.file.parent], notes)
    except UserError as error:
        has_folder = not stem or loose_key(stem) in map(loose_key, images.tops)
        if split == "train" or has_folder or not images.with_class_folders:
            raise
        notes.append(str(error))
        return []
    if _in_split_folder(found) or (not split and found.place == (stem,)):
        _start_paths_at(images.root, listing)
    return by_last_word(listing)


def _adds_nothing(found: FoundList, listed: ListedPaths, images: Tree) -> bool:
    """Whether it is a bare inventory, or a note inside a domain that its class folders describe better."""
    stem, split, _ = found.name
    if split or _in_split_folder(found):
        return False
    is_bare = not any(listed.labels)
    if found.place == (stem,) and stem in images.with_class_folders:
        return is_bare or 2 * len(listed.paths) <= images.image_counts[stem]
    return is_bare and names_no_domain(found.file.stem)


def _in_split_folder(found: FoundList) -> bool:
    return len(found.place) == 1 and bool(split_named(found.place[0]))


def _find_tables(tree: Tree, image_folder: Path) -> Iterator[tuple[Table, bool]]:
    """Each with whether it surely belongs to the data set."""
    files = [(at, name) for at, names in tree.files.items() for name in names if name.lower().endswith(TABLE_SUFFIXES)]
    paired = paired_folders(tree.tops)
    for folders, name in sorted(files):
        place = (*paired[folders[0]], *folders[1:]) if folders and folders[0] in paired else folders
        stem, suffix = _stem_and_suffix(name)
        # Where nothing else tells the domain, paths do by their first folder. A file that holds its images has none.
        domain, split = _place(place, stem, tree.root.resolve().name if suffix in WITH_IMAGES else "")
        file = tree.root.joinpath(*folders, name)
        required = ("path",) if suffix in WITH_IMAGES and stem != "metadata" else ("path", "label")
        starts = [image_folder.joinpath(*folders), image_folder, file.parent]
        stands_alone = not (tree.image_counts[folders[0]] if folders else tree.image_counts.total() > MAX_ILLUSTRATIONS)
        is_sure = stem.lower() == "metadata" or (suffix in WITH_IMAGES and stands_alone)
        yield Table(file, "/".join([*folders, name]), starts, required, domain, split), is_sure


def _place(folders: Folders, stem: str, last_resort: str) -> tuple[str | None, str]:
    """A table's domain and split, from the folders that it lies in, or else from its name."""
    parts = [folder.rpartition("=")[2] for folder in folders]  # Partitioned Parquet has folders such as domain=photo.
    name = parse_name(_SHARD_NUMBER.sub("", stem).removesuffix("_labels"))
    splits = [*map(split_named, parts[:1]), *(parse_name(part).split for part in parts[1:]), name.split]
    split = next(filter(None, splits), "all")
    candidates = [*parts, name.stem or "", last_resort]
    return next((part for part in candidates if not split_named(part) and not names_no_domain(part)), None), split


def _read_tables(
    tables: list[tuple[Table, bool]], lists: list[Listing], coverage: Coverage, catalogue: Catalogue, scratch: Scratch
) -> list[Listing]:
    tree = coverage.tree
    has_labels = tree.with_class_folders or any(any(listing.labels) for listing in lists)
    sure, optional = [], []
    for table, is_sure in tables:
        if table.file.is_file() and is_model_output(table.file):
            continue
        holds_images = table.file.name.lower().endswith(WITH_IMAGES)
        if is_sure or (holds_images and not has_labels):
            sure.append((table, _read_table(table, tree.root, catalogue, scratch)))
        elif not has_labels:
            optional.append(_read_table(table, tree.root, catalogue, scratch))
        elif not holds_images and (has_usual_name(table.file, tree) or "/" not in table.shown_as):
            # The folders serve without it, so its faults stop nothing.
            try:
                optional.append(_read_table(table, tree.root, Catalogue(), scratch))
            except UserError as error:
                catalogue.notes.append(str(error))
    _refuse_numbered_domains([table for table, found in sure if any(each.domain == table.domain for each in found)])
    listings = [listing for _, found in sure for listing in found]
    return listings + wanted_tables(list(filter(None, optional)), [*lists, *listings], coverage)


def _refuse_numbered_domains(tables: list[Table]) -> None:
    """`site-1` and `site-2` may be two domains, or two parts of one."""
    series: dict[tuple[Path, str | None], dict[str, bool]] = defaultdict(dict)
    for table in tables:
        *folders, name = table.shown_as.split("/")
        number = _SHARD_NUMBER.search(stem := _stem_and_suffix(name)[0])
        if number and stem[: number.start()] == table.domain and table.domain not in folders:
            series[table.file.parent, table.domain][name] = bool(_SURELY_COUNTS.fullmatch(number[0]))
    for (_, domain), files in series.items():
        if len(files) > 1 and not any(files.values()):
            raise UserError(
                f"{some(files, 4)} may be parts of the domain '{domain}', or a domain each. Put each domain's files "
                "in a folder that bears its name."
            )


def _stem_and_suffix(name: str) -> tuple[str, str]:
    suffix = next(suffix for suffix in TABLE_SUFFIXES if name.lower().endswith(suffix))
    return name[: -len(suffix)], suffix


def _read_table(table: Table, root: Path, catalogue: Catalogue, scratch: Scratch) -> list[Listing]:
    try:
        listings = read_table(table, catalogue, scratch)
    except NotATableError as error:
        catalogue.notes.append(str(error))
        return []
    for listing in listings:
        _start_paths_at(root, listing)
    return listings


def _start_paths_at(root: Path, listing: Listing) -> None:
    """File names repeat from folder to folder, and a stored path should tell which is meant."""
    starts = {file.folder for file in listing.files if isinstance(file, DiskFile)}
    leads = {
        start: "".join(f"{part}/" for part in start.relative_to(root).parts)
        for start in starts
        if start.is_relative_to(root)
    }
    listing.files = [
        DiskFile(root, leads[file.folder] + file.path)
        if isinstance(file, DiskFile) and file.folder in leads and not file.path.startswith("/")
        else file
        for file in listing.files
    ]


def _add_listed_and_other_folders(catalogue: Catalogue, listings: list[Listing], coverage: Coverage) -> None:
    tree, reached = coverage.tree, coverage.tops_of(listings)
    if tree.with_class_folders <= reached and not any(any(listing.labels) for listing in listings):
        for listing in listings:
            listing.labels = list(_class_folders(listing))
    if set(tree.image_counts) <= reached:
        _divide_a_single_domain(listings, tree)
    add_listings(catalogue, listings)
    domains = set(map(loose_key, catalogue.entries))
    listed = reached | {top for top in tree.tops if loose_key(top) in domains}
    if pictures := _illustrations(listings, set(tree.image_counts) - listed, tree):
        catalogue.notes.append(f"Left out, as a few pictures of no class: the folders {some(sorted(pictures))}.")
    if unlisted := coverage.unlisted(listings, listed):
        catalogue.notes.append(f"In no list or table, so left out, are {len(unlisted):,} images: {some(unlisted, 3)}.")
    add_folders(catalogue, tree.images(set(tree.tops) - listed - pictures))


def _illustrations(listings: list[Listing], tops: set[str], tree: Tree) -> set[str]:
    """Those of `tops` that hold a few images in folders of no class, where the data set's lie in Parquet or tars."""
    classes = {loose_key(label) for listing in listings for label in set(listing.labels) if label}
    if not classes or any(isinstance(listing.files[0], DiskFile) for listing in listings):
        return set()
    few = {top for top in tops & tree.with_class_folders if tree.image_counts[top] <= MAX_ILLUSTRATIONS}
    return few - {at[0] for at in tree.files if not classes.isdisjoint(map(loose_key, at))}


def _class_folders(listing: Listing) -> Iterator[str | None]:
    """The labels, where lists give only the splits."""
    for file in listing.files:
        folder = file.path.rpartition("/")[0].rpartition("/")[2]
        domain = loose_key(listing.domain or file.path.partition("/")[0])
        is_domain = domain in (loose_key(folder), loose_key(parse_name(folder).stem or folder))
        is_class = isinstance(file, DiskFile) and not (is_domain or split_named(folder) or names_no_domain(folder))
        yield folder if is_class else None


def _divide_a_single_domain(listings: list[Listing], tree: Tree) -> None:
    """Where one list, or one folder, has everything, the domains are the first folders in which the paths differ."""
    if len({listing.domain for listing in listings}) > 1:
        return
    if all(not listing.domain or is_stranger(listing, tree) for listing in listings):
        level = len(shared_folders([file.path for listing in listings for file in listing.files]))
        if holds_domains(listings, level):
            for listing in listings:
                listing.domain, listing.level = None, level
