"""Finding a model folder, before torch is loaded."""

from pathlib import Path

from ltc_scale.errors import UserError


def find_model(path: str | Path) -> Path:
    """`path` is a model folder, or the folder of the run that made one."""
    path = Path(path).expanduser()
    for folder in (path, path / "model"):
        if (folder / "model.json").is_file():
            return folder
    if (path / "run.json").is_file():
        raise UserError(f"The run in {path} has no model yet. Finish it with the command that started it.")
    raise UserError(f"There is no model in {path}. Give a finished run's folder, or the `model` folder inside it.")
