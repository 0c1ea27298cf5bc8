"""What a few labels gain, and what confidence is worth: python -m benchmarks.few_labels SHARDS TARGET [--count N]

The shards need the target's labels, which answer `suggest` and score the runs, and no test split.
"""

import argparse
import csv
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.metrics import roc_auc_score

from harness.forked_job import ForkedJob
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import open_split
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.inference.evaluation import all_features
from ltc_scale.inference.model import load_model
from ltc_scale.inference.scoring import probabilities

DRAWS, BINS, UNKNOWN_EVERY, BAR = 3, 15, 4, 0.8


def command(*words: object) -> None:
    with ForkedJob(1, words) as job:
        if job.wait() != [0]:
            raise SystemExit(job.output)


class Trial:
    def __init__(self, shards: Path, target: str, scratch: Path, overrides: list[str]) -> None:
        self.shards, self.target, self.scratch, self.overrides = shards, target, scratch, overrides
        self.manifest = Manifest.load(shards)
        self.images = open_split(shards, self.manifest, target, "train")
        self.paths, self.truth = self.images.paths(), np.array(self.manifest.classes)[self.images.labels]

    def run(self, name: str, *settings: str) -> tuple[np.ndarray, np.ndarray]:
        """For each target image, whether the answer is right, and its confidence."""
        task = [f"data.shards={self.shards}", f"data.target={self.target}", f"run.dir={self.scratch / name}"]
        command("train", *task, "train.finetune=false", "monitoring.port=null", *self.overrides, *settings)
        return self.answers(name)

    def answers(self, name: str, calibrated: bool = True) -> tuple[np.ndarray, np.ndarray]:
        model = load_model(self.scratch / name, device="cpu")
        if not calibrated:
            model.classifier.method.head.get_buffer("temperature").fill_(1)
        confidence, answers = probabilities(model.classifier.predictor, all_features(model, self.images)).max(1)
        return np.array(model.classes)[answers] == self.truth, confidence.numpy()

    def with_labels(self, name: str, count: int, *options: str) -> tuple[np.ndarray, np.ndarray]:
        """For each target image, whether the answer is right, and whether it was labelled."""
        asked, filled = self.scratch / f"{name}-asked.csv", self.scratch / f"{name}.csv"
        command("suggest", self.scratch / "none", "--count", count, "--out", asked, *options)
        chosen = np.isin(self.paths, [row["path"] for row in csv.DictReader(asked.open())])
        with filled.open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *np.stack([self.paths, self.truth], 1)[chosen]])
        return self.run(name, f"data.target_labels={filled}")[0], chosen

    def shards_without(self, classes: list[str]) -> Path:
        """The sources lack these classes, and the target keeps them."""
        catalogue = Catalogue()
        for domain in self.manifest.domains:
            images = open_split(self.shards, self.manifest, domain, "train")
            for content, path, label in zip(images.read(slice(None)), images.paths(), images.labels, strict=True):
                if domain == self.target or self.manifest.classes[label] not in classes:
                    catalogue.add(domain, "train", MemoryFile(content, path), self.manifest.classes[label])
        build_shards(catalogue, self.scratch / "shards", workers=1, quiet=True)
        return self.scratch / "shards"


def calibration_error(right: np.ndarray, confidence: np.ndarray) -> float:
    bins = (confidence * BINS).astype(int).clip(max=BINS - 1)
    return np.abs(np.bincount(bins, right - confidence)).sum() / len(right)


def measure(trial: Trial, count: int) -> None:
    right, confidence = trial.run("none")
    before = calibration_error(*trial.answers("none", calibrated=False))
    print(f"Calibration error: {calibration_error(right, confidence):.3f}, and {before:.3f} uncalibrated")
    print(f"At {BAR}: {(confidence >= BAR).mean():.1%} labelled, {right[confidence >= BAR].mean():.1%} of them rightly")

    if count:
        suggested = trial.with_labels("suggested", count)
        drawn = [trial.with_labels(f"random{seed}", count, "--random", f"--seed={seed}") for seed in range(DRAWS)]
        rest = ~np.any([chosen for _, chosen in (suggested, *drawn)], axis=0)
        randoms = ", ".join(f"{found[rest].mean():.1%}" for found, _ in drawn)
        print(
            f"On the {rest.sum():,} images that no arm labelled: {right[rest].mean():.1%} with no labels, {randoms} "
            f"with {count} random ones, {suggested[0][rest].mean():.1%} with suggested ones"
        )

    unknown = np.isin(trial.truth, missing := trial.manifest.classes[::UNKNOWN_EVERY])
    _, confidence = trial.run("unknown", f"data.shards={trial.shards_without(missing)}")
    print(
        f"With {len(missing)} classes in no source: AUROC {roc_auc_score(~unknown, confidence):.2f}; {BAR} keeps out "
        f"{(confidence[unknown] < BAR).mean():.0%} of their images, and {(confidence[~unknown] < BAR).mean():.0%} of "
        "the others"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path)
    parser.add_argument("target")
    parser.add_argument("--count", type=int, default=0, help="labels in each arm; 0 measures confidence alone")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    with TemporaryDirectory() as scratch:
        measure(Trial(arguments.shards, arguments.target, Path(scratch), arguments.overrides), arguments.count)
