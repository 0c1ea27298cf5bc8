import csv
import re
from pathlib import Path

import numpy as np

from ltc_scale.runs.cards import Result
from tests.conftest import CLASSES, DOMAINS, stripes

PAGE = (Path(__file__).parents[2] / "docs" / "improving.md").read_text()


def add_photos(names, numbers):
    for name, tint in zip(names, DOMAINS.values(), strict=False):
        for number in numbers:
            path = Path("photos", name, "" if name == "field" else CLASSES[number % 4], f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stripes(number % 4, tint, np.random.default_rng(number)))


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def fill_in(file):
    """As a spreadsheet in Europe saves it."""
    lines = [f"{row['path']};{row['guess']};{CLASSES[int(Path(row['path']).stem) % 4]}" for row in rows_of(file)]
    Path(file).write_text("\r\n".join(["path;guess;label", *lines, ";;"]), "utf-8-sig")


def test_the_pages_commands_take_a_user_round(run_command, command, frozen_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos(["field", "studio", "web"], range(60))
    printed = []
    for words in map(str.split, re.findall(r"^    ltc-scale (.*)", PAGE, re.MULTILINE)):
        if words[0] == "train":
            small = frozen_settings[3:] if "start_from" in str(words) else frozen_settings
            keep_frozen = ["train.finetune=false", "data.features=cache"]
            printed.append(run_command(*words, *small, *keep_frozen))
            continue
        if "data/week2" in words:
            add_photos(["field"], range(60, 66))
        printed.append(command(*words).out)
        if words[0] == "suggest":
            assert len(rows := rows_of(words[-1])) == int(words[-3]) and not any(row["label"] for row in rows)
            fill_in(words[-1])
            assert "never replaced" in command(*words, "--overwrite", status=1).err

    assert re.search(r"This model: [\d.]+% \(\d+ of 20\); 95% interval .*\nBefore adapting: .*\n.*chance", printed[4])
    labelled, later = Result.load(Path("runs/labelled")), Result.load(Path("runs/week2"))
    assert (labelled.target_labels_used, labelled.target_images, later.target_images) == (12, 48, 54)
    assert re.search(r"features 186 images, 180 of them", printed[-1])
    assert len(rows_of("predictions.csv")) == 60
