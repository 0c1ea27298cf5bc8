"""The one way to score a model, in training and afterwards, and the accuracies that follow."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from ltc_scale.method.interface import Predictor
from ltc_scale.method.scores import entropy, information_score
from ltc_scale.text import Cell

BATCH = 512
MAX_PRINTED_CLASSES = 20
PRINTED_PAIRS = 20
MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    "images": lambda logits: logits.new_ones(len(logits)),
    "entropy": entropy,
    "probabilities": lambda logits: logits.softmax(1),
    "chosen": lambda logits: torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1),
}


@dataclass
class Tally:
    """Sums over images, so the tallies of ranks add."""

    pairs: Counter[tuple[int, int]]
    """Of labelled images: (true, predicted)."""
    sums: dict[str, Tensor]
    """Of each of `MEASURES`, and of the method's observations."""

    def __add__(self, other: "Tally") -> "Tally":
        sums = {name: self.sums.get(name, 0) + total for name, total in other.sums.items()}
        return Tally(self.pairs + other.pairs, self.sums | sums)

    def observations(self) -> dict[str, float]:
        return {name: float(total / self.sums["images"]) for name, total in self.sums.items() if name not in MEASURES}

    def shares(self) -> list[float]:
        return (self.sums["chosen"] / self.sums["images"]).tolist()

    def label_free_score(self) -> float:
        return information_score(*(self.sums[name] / self.sums["images"] for name in ("probabilities", "entropy")))


def tally(predictor: Predictor, features: Iterable[Tensor], labels: Sequence[int], advance: Callable) -> Tally:
    """`advance` is told each batch's size. Nothing is read from the device before the end."""
    total, predicted = Tally(Counter(), {}), []
    for batch in features:
        logits, observations = predictor(batch)
        measures = {name: measure(logits) for name, measure in MEASURES.items()}
        total += Tally(Counter(), {name: values.double().sum(0) for name, values in (measures | observations).items()})
        predicted.append(logits.argmax(1))
        advance(len(batch))
    pairs = zip(labels, torch.cat(predicted).tolist() if predicted else [], strict=True)
    return Tally(
        Counter(pair for pair in pairs if pair[0] >= 0), {name: sum_.cpu() for name, sum_ in total.sums.items()}
    )


def probabilities(predictor: Predictor, features: Tensor) -> Tensor:
    return torch.cat([predictor(part)[0].softmax(1) for part in features.split(BATCH)])


def answers(predictor: Predictor, features: Tensor) -> list[int]:
    return probabilities(predictor, features).argmax(1).tolist()


class Confusion:
    def __init__(self, classes: list[str], pairs: Counter[tuple[int, int]]) -> None:
        """`pairs` counts (true, predicted) by position in `classes`. Most of a large matrix is zero."""
        self.classes, self.pairs = classes, pairs
        self.images: Counter[int] = Counter()
        for (true, _), count in sorted(pairs.items()):
            self.images[true] += count

    def accuracy(self) -> float:
        """In percent, as are the others."""
        return 100 * sum(self.pairs[true, true] for true in self.images) / self.images.total()

    def class_accuracy(self) -> dict[int, float]:
        """Of the classes that have images."""
        return {true: 100 * self.pairs[true, true] / count for true, count in self.images.items()}

    def mean_class_accuracy(self) -> float:
        return sum(self.class_accuracy().values()) / len(self.images)

    def mistakes(self) -> list[tuple[int, int, int]]:
        """(true, predicted, count), the commonest first."""
        wrong = [(*pair, count) for pair, count in sorted(self.pairs.items()) if pair[0] != pair[1]]
        return sorted(wrong, key=lambda mistake: -mistake[2])

    def rows(self) -> Iterator[list[Cell]]:
        yield ["class", "images", "accuracy", *self.classes]
        for true, accuracy in self.class_accuracy().items():
            yield [self.classes[true], self.images[true], round(accuracy, 2), *self._counts(true)]

    def as_json(self) -> dict[str, Any]:
        classes: dict[str, Any] = {
            self.classes[true]: {"images": self.images[true], "accuracy": accuracy, "predicted": {}}
            for true, accuracy in self.class_accuracy().items()
        }
        for (true, predicted), count in self.pairs.most_common():
            classes[self.classes[true]]["predicted"][self.classes[predicted]] = count
        totals = {"accuracy": self.accuracy(), "mean_class_accuracy": self.mean_class_accuracy()}
        return {"images": self.images.total(), **totals, "classes": classes}

    def as_text(self) -> str:
        """The matrix where it fits a terminal, and otherwise its largest entries."""
        fits = len(self.classes) <= MAX_PRINTED_CLASSES
        # Rows carry the names, and the columns' letters refer to them.
        letters = [chr(ord("a") + number) for number in range(len(self.classes))] if fits else []
        headings = ["class", "images", "accuracy", *(["taken for", *letters] if fits else [])]
        accuracies, rows = self.class_accuracy(), []
        for true in range(len(self.classes)) if fits else accuracies:
            accuracy = f"{accuracies[true]:.2f}%" if true in accuracies else "-"
            counts = [letters[true], *self._counts(true)] if fits else []
            rows.append([self.classes[true], f"{self.images[true]:,}", accuracy, *counts])
        sides = ["left"] + ["right"] * (len(headings) - 1)
        lines = [tabulate(rows, headings, "plain", disable_numparse=True, colalign=sides)]
        if not fits and (mistakes := self.mistakes()[:PRINTED_PAIRS]):
            lines += ["", "The commonest mistakes; --out FILE.csv writes the whole matrix:"]
            lines += [f"{n:7,}  {self.classes[true]} taken for {self.classes[taken]}" for true, taken, n in mistakes]
        return "\n".join(lines)

    def _counts(self, true: int) -> list[int]:
        return [self.pairs[true, predicted] for predicted in range(len(self.classes))]
