"""The recipe format; shards/README.md describes it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from ltc_scale.data.sharding.files import MAX_FILE_BYTES
from ltc_scale.data.sharding.sources.text_files import read_lines
from ltc_scale.errors import UserError

SplitName = Literal["train", "test"]
Name = Annotated[str, Field(pattern=r"^\w[\w .-]*$")]
"""Safe as a file's name: it leads out of no folder."""
Variable = Annotated[list[str | int], Field(min_length=1)]
"""A MATLAB variable's name, then any indices into its cells."""


class _Recipe(BaseModel, extra="forbid"):
    format_version: Literal[1]
    title: str
    credit: str


class Published(BaseModel, extra="forbid"):
    path: Annotated[str, Field(pattern=r"^([\w.-]+/)*\w[\w.-]*$")]
    """Below the recipe's `base_url`."""
    md5: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class ListedDomain(BaseModel, extra="forbid"):
    archive: Published
    lists: dict[SplitName, Published]


class ListsRecipe(_Recipe):
    layout: Literal["lists"]
    base_url: Annotated[str, Field(pattern=r"^https?://[!-~]+/$")]
    domains: dict[Name, ListedDomain]


class FoldersRecipe(_Recipe):
    layout: Literal["folders"]
    domains: Annotated[dict[Name, PositiveInt], Field(min_length=1)]
    """The published number of images in each."""


class MatlabSplit(BaseModel, extra="forbid"):
    file: Name
    images: Variable
    labels: Variable
    image_axis: Annotated[int, Field(ge=0, le=3)] = 0
    limit: PositiveInt | None = None


class MatlabRecipe(_Recipe):
    layout: Literal["matlab"]
    classes: list[str]
    label_aliases: dict[int, int] = {}
    domains: dict[Name, dict[SplitName, MatlabSplit]]


Recipe = ListsRecipe | FoldersRecipe | MatlabRecipe


def load_recipe(path: Path) -> Recipe:
    adapter: TypeAdapter[Recipe] = TypeAdapter(Annotated[Recipe, Field(discriminator="layout")])
    try:
        return adapter.validate_json("".join(read_lines(path, MAX_FILE_BYTES)))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:])) or "the file"
        raise UserError(
            f"{path} is not a valid recipe. In {place}: {first['msg']}. shards/README.md describes the format. "
            "If it is a table in JSON lines, give it the suffix .jsonl."
        ) from None
