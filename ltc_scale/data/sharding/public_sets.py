"""Following a recipe."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ltc_scale.data.images import has_image_suffix, is_junk
from ltc_scale.data.sharding.catalogue import Catalogue, some
from ltc_scale.data.sharding.files import ImageFile, ZipMember, member_names
from ltc_scale.data.sharding.folders import add_folders
from ltc_scale.data.sharding.lists import ImageList, add_lists, read_list
from ltc_scale.data.sharding.matlab import add_matlab_split
from ltc_scale.data.sharding.own_folder import disk_files
from ltc_scale.data.sharding.recipe import FoldersRecipe, ListsRecipe, MatlabRecipe, Recipe
from ltc_scale.data.sharding.supply import Supply
from ltc_scale.data.sharding.typed import on_disk, probes
from ltc_scale.errors import UserError


def add_public_set(catalogue: Catalogue, recipe: Recipe, supply: Supply) -> None:
    if isinstance(recipe, ListsRecipe):
        _add_listed(catalogue, recipe, supply)
    elif supply.at_hand is None:
        raise UserError(f"The recipe for {recipe.title} downloads nothing. Say where its files are with --from DIR.")
    elif isinstance(recipe, FoldersRecipe):
        _add_class_folders(catalogue, recipe, _domain_files(recipe, supply, supply.at_hand))
    else:
        _add_matlab(catalogue, recipe, supply)
    catalogue.notes.append(f"{recipe.title}: {recipe.credit}")


def _add_listed(catalogue: Catalogue, recipe: ListsRecipe, supply: Supply) -> None:
    # Where both are at hand the zip wins, as the folder may be only partly unpacked.
    unpacked = {
        name: [folder.parent for folder in supply.find(name) if folder.is_dir()]
        for name, domain in recipe.domains.items()
        if not any(supply.find(domain.archive.name))
    }
    list_files = [file for domain in recipe.domains.values() for file in domain.lists.values()]
    archives = [domain.archive for name, domain in recipe.domains.items() if not unpacked.get(name)]
    obtained = supply.obtain(recipe.base_url, [*list_files, *archives])
    lists = []
    for name, domain in recipe.domains.items():
        archive = obtained.get(domain.archive.name)
        members = member_names(archive) if archive else []
        for split, file in domain.lists.items():
            source = obtained[file.name]
            paths, labels = read_list(source)
            files = _in_zip(paths, source, archive, members) if archive else on_disk(paths, source, unpacked[name])
            lists.append(ImageList(source, name, split, files, labels))
    add_lists(catalogue, lists)


def _in_zip(paths: list[str], listed_in: Path, archive: Path, members: list[str]) -> Sequence[ImageFile]:
    """A repacked zip may hold the listed paths inside a further folder."""
    for path in probes(paths):
        for member in members:
            if member == path or member.endswith(f"/{path}"):
                prefix = member.removesuffix(path)
                return [ZipMember(archive, prefix + listed, listed) for listed in paths]
    raise UserError(f"{archive} does not hold the images in {listed_in}, such as {paths[0]}. Fetch the right zip.")


def _add_class_folders(catalogue: Catalogue, recipe: FoldersRecipe, files: Iterable[ImageFile]) -> None:
    add_folders(catalogue, files)
    for domain, published in recipe.domains.items():
        found = sum(map(len, catalogue.entries.get(domain, {}).values()))
        if not found:
            raise UserError(f"The folder '{domain}' holds no images. Unpack {recipe.title} again.")
        if found != published:
            catalogue.notes.append(f"{domain} has {found:,} images, where the published set has {published:,}.")


def _domain_files(recipe: FoldersRecipe, supply: Supply, at_hand: Path) -> Sequence[ImageFile]:
    """From the first folder, or else zip, that holds every domain."""
    for first in supply.find(next(iter(recipe.domains))):
        if all((first.parent / domain).is_dir() for domain in recipe.domains):
            return [file for domain in recipe.domains for file in disk_files(first.parent, first.parent / domain)]
    for archive in sorted(at_hand.glob("[!.]*.zip")) if at_hand.is_dir() else [at_hand]:
        if files := _zipped_domains(archive, set(recipe.domains)):
            return files
    raise UserError(
        f"{at_hand} has no folder or zip with all the domains of {recipe.title}: {some(recipe.domains)}. "
        "Unpack the data set, and give the folder that holds them."
    )


def _zipped_domains(archive: Path, domains: set[str]) -> list[ZipMember]:
    by_prefix: dict[str, list[ZipMember]] = {}
    for member in member_names(archive):
        *folders, name = member.split("/")
        is_image = has_image_suffix(name) and not is_junk(name) and not any(is_junk(f, folder=True) for f in folders)
        depth = next((depth for depth, folder in enumerate(folders) if folder in domains), None)
        if is_image and depth is not None:
            file = ZipMember(archive, member, "/".join([*folders[depth:], name]))
            by_prefix.setdefault("/".join(folders[:depth]), []).append(file)
    return next((files for files in by_prefix.values() if {f.path.partition("/")[0] for f in files} == domains), [])


def _add_matlab(catalogue: Catalogue, recipe: MatlabRecipe, supply: Supply) -> None:
    names = dict.fromkeys(split.file for splits in recipe.domains.values() for split in splits.values())
    if missing := [name for name in names if not any(supply.find(name))]:
        raise UserError(f"{supply.at_hand} lacks {some(missing)}. Put all the files of {recipe.title} there.")
    catalogue.class_order += recipe.classes
    for domain, splits in recipe.domains.items():
        for split, described in splits.items():
            add_matlab_split(catalogue, recipe, domain, split, next(supply.find(described.file)))
