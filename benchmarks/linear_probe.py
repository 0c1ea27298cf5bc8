"""From folders to labels, beside the peer: a linear probe on frozen DINOv2-small, written with timm and scikit-learn.

python -m benchmarks.linear_probe FOLDER TARGET, where FOLDER holds DOMAIN/CLASS/IMAGE. Each contender starts with no
stored features, and is charged the CPU time of all its processes, imports included.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BATCH, SIDE = 8, 224
"""The batch at which the probe is fastest on a CPU."""


def probe(folder: Path, target: str, out: Path) -> None:
    import timm
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression

    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=SIDE)
    network = network.eval().to(torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    transform = timm.data.create_transform(SIDE, interpolation="bicubic", crop_pct=1, crop_mode="squash")

    @torch.inference_mode()
    def embedded(files: list[Path]) -> torch.Tensor:
        batches = (files[start : start + BATCH] for start in range(0, len(files), BATCH))
        pixels = (torch.stack([transform(Image.open(file).convert("RGB")) for file in batch]) for batch in batches)
        return torch.nn.functional.normalize(torch.cat([network(batch.bfloat16()) for batch in pixels]).float())

    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".png"))
    targets = [file for file in files if file.is_relative_to(folder / target)]
    sources = sorted(set(files) - set(targets))
    classifier = LogisticRegression(C=30, max_iter=200).fit(embedded(sources), [file.parent.name for file in sources])
    with out.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *zip(targets, classifier.predict(embedded(targets)), strict=True)]
        )


def contenders(folder: Path, target: str, scratch: Path) -> dict[str, list[list[object]]]:
    """Each one's commands. The last takes the file for its labels as a further word."""
    shards, run, ours = scratch / "shards", scratch / "run", ["-m", "ltc_scale"]
    settings = [
        f"data.shards={shards}",
        f"data.target={target}",
        f"run.dir={run}",
        f"data.features={scratch / 'cache'}",
    ]
    return {
        "ours": [
            [*ours, "shard", folder, shards],
            [*ours, "train", *settings, "monitoring.port=null"],
            [*ours, "predict", run, folder / target, "--out"],
        ],
        "linear probe": [["-m", "benchmarks.linear_probe", folder, target, "--only-probe"]],
    }


def compare(folder: Path, target: str) -> None:
    print("| Contender | CPU time | Accuracy |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (*first, last) in contenders(folder, target, Path(scratch)).items():
            labels, before = Path(scratch, f"{name}.csv"), _children_seconds()
            for words in [*first, [*last, labels]]:
                subprocess.run([sys.executable, *map(str, words)], check=True, stdout=sys.stderr)
            right = [Path(row["path"]).parent.name == row["label"] for row in csv.DictReader(labels.open())]
            seconds = _children_seconds() - before
            print(f"| {name} | {seconds:.0f} s | {sum(right) / len(right):.1%} of {len(right):,} |", flush=True)


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("target")
    parser.add_argument(
        "--only-probe", type=Path, metavar="FILE.csv", help="write the probe's labels, and time nothing"
    )
    arguments = parser.parse_args()
    if arguments.only_probe:
        probe(arguments.folder, arguments.target, arguments.only_probe)
    else:
        compare(arguments.folder, arguments.target)
