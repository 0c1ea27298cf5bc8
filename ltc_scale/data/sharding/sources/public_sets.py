"""Following a recipe, to lists and zips, class folders or the arrays of .mat files."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import DiskFile, ImageFile, PixelArray, ZipMember, member_names
from ltc_scale.data.sharding.names import loose_key
from ltc_scale.data.sharding.output import Journal
from ltc_scale.data.sharding.sources.download import RecipeInputs
from ltc_scale.data.sharding.sources.folders import add_folders
from ltc_scale.data.sharding.sources.listing import Listing, add_listings
from ltc_scale.data.sharding.sources.lists import FoundList, list_name, listing_of, one_variant, read_list
from ltc_scale.data.sharding.sources.locating import on_disk, probes
from ltc_scale.data.sharding.sources.recipe import FoldersRecipe, ListsRecipe, MatlabRecipe, Recipe, SplitName, Variable
from ltc_scale.data.sharding.sources.tree import Tree
from ltc_scale.errors import UserError
from ltc_scale.images.finding import has_image_suffix, is_junk, list_folder
from ltc_scale.text import some


def add_public_set(catalogue: Catalogue, recipe: Recipe, inputs: RecipeInputs) -> None:
    if isinstance(recipe, ListsRecipe):
        _add_listed(catalogue, recipe, inputs)
    elif inputs.at_hand is None:
        raise UserError(f"The recipe for {recipe.title} downloads nothing. Say where its files are with --from DIR.")
    elif isinstance(recipe, FoldersRecipe):
        _add_class_folders(catalogue, recipe, inputs, inputs.at_hand)
    else:
        _add_matlab(catalogue, recipe, inputs)
    catalogue.notes.append(f"{recipe.title}: {recipe.credit}")


def _add_listed(catalogue: Catalogue, recipe: ListsRecipe, inputs: RecipeInputs) -> None:
    # Where both are at hand the zip wins, as the folder may be only partly unpacked.
    unpacked = {
        name: [folder.parent for folder in inputs.find(name) if folder.is_dir()]
        for name, domain in recipe.domains.items()
        if not any(inputs.find(domain.archive.name))
    }
    list_files = [file for domain in recipe.domains.values() for file in domain.lists.values()]
    archives = [domain.archive for name, domain in recipe.domains.items() if not unpacked.get(name)]
    obtained = inputs.obtain(recipe.base_url, [*list_files, *archives])
    lists = []
    for name, domain in recipe.domains.items():
        archive = obtained.get(domain.archive.name)
        members = member_names(archive) if archive else []
        for split, file in domain.lists.items():
            source = obtained[file.name]
            paths, labels, lines = read_list(source)
            files = (
                _in_zip(paths, source, archive, members)
                if archive
                else on_disk(paths, source, unpacked[name], name, catalogue.notes)
            )
            lists.append(Listing(source, name, split, [*files], labels, lines, is_list=True))
    add_listings(catalogue, lists)


def _in_zip(paths: list[str], listed_in: Path, archive: Path, members: list[str]) -> Sequence[ImageFile]:
    """A repacked zip may hold the listed paths inside a further folder."""
    for path in probes(paths):
        for member in members:
            if member == path or member.endswith(f"/{path}"):
                prefix = member.removesuffix(path)
                return [ZipMember(archive, prefix + listed, listed) for listed in paths]
    raise UserError(f"{archive} does not hold the images in {listed_in}, such as {paths[0]}. Fetch the right zip.")


def _add_class_folders(catalogue: Catalogue, recipe: FoldersRecipe, inputs: RecipeInputs, at_hand: Path) -> None:
    names = {loose_key(domain): domain for domain in recipe.domains}
    root = next((folder for folder in inputs.folders if len(_domain_folders(folder, names)) == len(names)), None)
    if root and not _begun_whole(inputs) and (lists := _split_lists(root, at_hand, names)):
        add_listings(catalogue, [listing_of(found, read_list(found.file), [root], catalogue.notes) for found in lists])
        catalogue.notes.append(f"The splits are those of the lists in {lists[0].file.parent}.")
    else:
        add_folders(catalogue, _unpacked(root, names) if root else _zipped(recipe, at_hand, names))
    catalogue.entries = {names[loose_key(domain)]: splits for domain, splits in catalogue.entries.items()}
    for domain, published in recipe.domains.items():
        found = len({entry.file.path for entries in catalogue.entries.get(domain, {}).values() for entry in entries})
        if not found:
            raise UserError(f"The folder '{domain}' holds no images. Unpack {recipe.title} again.")
        if found != published:
            catalogue.notes.append(f"{domain} has {found:,} images, where the published set has {published:,}.")


def _begun_whole(inputs: RecipeInputs) -> bool:
    """Shards of whole domains are continued and repaired as such, since runs may depend on them."""
    if inputs.overwrite or not (inputs.out / Journal.FILE).exists():
        return False
    return not any(stem.endswith("-test") for stem in Journal.load(inputs.out).tars)


def _domain_folders(folder: Path, names: dict[str, str]) -> Collection[str]:
    """One for each domain. Copies spell them their own way: `Real World`, `Real_World`, `real_world`."""
    found = [name for name, is_folder in list_folder(folder) if is_folder and loose_key(name) in names]
    return {loose_key(name): name for name in sorted(found, key=lambda name: name in names.values())}.values()


def _split_lists(root: Path, at_hand: Path, names: dict[str, str]) -> list[FoundList]:
    """From the first folder near the domains' that has a train list for each, and lists to score on."""
    near = [root] if root == at_hand else [root, root.parent]
    for place in (*near, *(folder / name for folder in near for name, is_folder in list_folder(folder) if is_folder)):
        texts = {name: list_name(name) for name, _ in list_folder(place) if name.lower().endswith(".txt")}
        lists = [
            FoundList(place / text, name._replace(stem=names[loose_key(name.stem)]), ())
            for text, name in texts.items()
            if name.stem and name.split and loose_key(name.stem) in names
        ]
        trained = {found.name.stem for found in lists if found.name.split == "train"}
        if len(trained) == len(names) and any(found.name.split in ("val", "test") for found in lists):
            return one_variant(lists)
    return []


def _unpacked(root: Path, names: dict[str, str]) -> Iterable[ImageFile]:
    folders = _domain_folders(root, names)
    return (DiskFile(root, f"{name}/{file.path}") for name in folders for file in Tree.of(root / name).images())


def _zipped(recipe: FoldersRecipe, at_hand: Path, names: dict[str, str]) -> Iterable[ImageFile]:
    """From the first zip that holds every domain."""
    for archive in sorted(at_hand.glob("[!.]*.zip")) if at_hand.is_dir() else [at_hand]:
        by_prefix: dict[str, list[ZipMember]] = {}
        for member in member_names(archive):
            *folders, name = member.split("/")
            is_image = (
                has_image_suffix(name) and not is_junk(name) and not any(is_junk(f, folder=True) for f in folders)
            )
            depth = next((depth for depth, folder in enumerate(folders) if loose_key(folder) in names), None)
            if is_image and depth is not None:
                file = ZipMember(archive, member, "/".join([*folders[depth:], name]))
                by_prefix.setdefault("/".join(folders[:depth]), []).append(file)
        for files in by_prefix.values():
            if {loose_key(file.path.partition("/")[0]) for file in files} == names.keys():
                return files
    raise UserError(
        f"{at_hand} has no folder or zip with all the domains of {recipe.title}: {some(recipe.domains)}. "
        "Unpack the data set, and give the folder that holds them."
    )


def _add_matlab(catalogue: Catalogue, recipe: MatlabRecipe, inputs: RecipeInputs) -> None:
    names = dict.fromkeys(split.file for splits in recipe.domains.values() for split in splits.values())
    if missing := [name for name in names if not any(inputs.find(name))]:
        raise UserError(f"{inputs.at_hand} lacks {some(missing)}. Put all the files of {recipe.title} there.")
    catalogue.class_order += recipe.classes
    for domain, splits in recipe.domains.items():
        for split, described in splits.items():
            add_matlab_split(catalogue, recipe, domain, split, next(inputs.find(described.file)))


def add_matlab_split(catalogue: Catalogue, recipe: MatlabRecipe, domain: str, split: SplitName, file: Path) -> None:
    described = recipe.domains[domain][split]
    images = _images(file, _variable(file, described.images), described.image_axis)
    labels = [recipe.label_aliases.get(label, label) for label in _labels(_variable(file, described.labels))]
    if len(labels) != len(images):
        raise _unexpected(file, f"it has {len(images):,} {split} images and {len(labels):,} labels")
    if unknown := set(labels) - set(range(len(recipe.classes))):
        raise _unexpected(file, f"it has the label {min(unknown)}, and there are {len(recipe.classes)} classes")
    # Drawn at random, as a file may be sorted by class. RandomState's stream is the same in every NumPy release.
    for row in np.random.RandomState(0).permutation(len(images))[: described.limit]:
        image = PixelArray(images[row].copy(), f"{file.name}/{split}/{row}")
        catalogue.add(domain, split, image, recipe.classes[int(labels[row])])


def _variable(file: Path, variable: Variable) -> np.ndarray:
    from scipy.io import loadmat

    try:
        value: Any = loadmat(file, variable_names=variable[:1])
    except Exception as error:  # SciPy raises many types on a damaged file.
        raise UserError(f"{file} cannot be read as a .mat file ({error}). Fetch it again.") from None
    try:
        for key in variable:
            value = value[key]
    except (KeyError, IndexError):
        raise _unexpected(file, f"it has no variable {'/'.join(map(str, variable))}") from None
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "uif" or not value.size:
        raise _unexpected(file, f"{variable[0]} is not an array of numbers")
    return value


def _images(file: Path, array: np.ndarray, image_axis: int) -> np.ndarray:
    """As uint8, (images, height, width) or (images, height, width, 3)."""
    sides = [side for axis, side in enumerate(array.shape) if axis != image_axis and side > 1]
    if image_axis >= array.ndim or len(sides) < 2 or sides[2:] not in ([], [3]):
        raise _unexpected(file, f"its images have the shape {array.shape}")
    images = np.moveaxis(array, image_axis, 0).reshape(-1, *sides)
    if images.dtype == np.uint8:
        return images
    return np.rint(images * (255 if images.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)


def _labels(array: np.ndarray) -> list[int]:
    one_hot = array.ndim == 2 and min(array.shape) > 1
    return (array.argmax(axis=1) if one_hot else array.ravel()).tolist()


def _unexpected(file: Path, fault: str) -> UserError:
    return UserError(f"{file} is not what the recipe describes: {fault}. Fetch the usual file, or adapt the recipe.")
