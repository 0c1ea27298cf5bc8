"""Telling what kind of source was given, and reading it."""

from pathlib import Path

from ltc_scale.data.sharding import recipe_files
from ltc_scale.data.sharding.catalogue import Catalogue, as_lines
from ltc_scale.data.sharding.sources.download import RecipeInputs
from ltc_scale.data.sharding.sources.listing import add_listings
from ltc_scale.data.sharding.sources.own_folder import add_own_folder
from ltc_scale.data.sharding.sources.public_sets import add_public_set
from ltc_scale.data.sharding.sources.recipe import load_recipe
from ltc_scale.data.sharding.sources.tables import WITH_IMAGES, Table, read_table
from ltc_scale.data.sharding.sources.tables.scratch import Scratch
from ltc_scale.errors import UserError, suggest
from ltc_scale.images.finding import find_typed
from ltc_scale.progress import Progress

_ARCHIVES = {".zip", ".gz", ".xz", ".bz2", ".7z", ".rar"}
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}


def read_source(
    source: str | Path, at_hand: Path | None, out: Path, overwrite: bool, progress: Progress, scratch: Scratch
) -> Catalogue:
    catalogue, path, recipes = Catalogue(), find_typed(Path(source)), recipe_files()
    suffix, at_hand = path.suffix.lower(), at_hand and find_typed(at_hand)
    if at_hand and not at_hand.exists():
        raise UserError(f"--from {at_hand} does not exist. Check the path.")
    if isinstance(source, str) and source in recipes:
        if not at_hand and path.is_dir() and not out.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"'{source}' is both a recipe and a folder here. Add --from {source} to follow the recipe with "
                f"that folder's files, or write ./{source} to read it as a folder of your own."
            )
        path, suffix = recipes[source], ".json"

    if path.is_dir():
        add_own_folder(catalogue, path, at_hand, scratch)
    elif not path.is_file():
        raise UserError(
            f"'{source}' is no folder, file or recipe. Check the path. Recipes: {suggest(path.name, recipes)}"
        )
    elif suffix == ".json":
        add_public_set(catalogue, load_recipe(path), RecipeInputs(at_hand, out, overwrite, progress, catalogue.notes))
    elif suffix in _ARCHIVES and not path.name.lower().endswith(WITH_IMAGES):
        raise UserError(f"{path} is an archive. Unpack it and give the folder.")
    elif suffix in _WORKBOOKS:
        raise UserError(f"{path} is a workbook. Save its sheet as 'CSV UTF-8' and give that file.")
    else:
        add_listings(catalogue, read_table(Table(path, path.name, [at_hand or path.parent]), catalogue, scratch))
    if not catalogue.entries:
        raise UserError(
            f"{path} holds no images inside folders. Arrange them as DOMAIN/CLASS/IMAGE.{as_lines(catalogue.notes)}"
        )
    return catalogue
