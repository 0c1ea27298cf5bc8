"""What a model took each class for, and the accuracies that follow."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ltc_scale.csv_lines import Cell

MAX_PRINTED_CLASSES = 20
PRINTED_PAIRS = 20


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
        name_width = max(map(len, ["class", *self.classes]))
        width = len(str(max(self.pairs.values()))) + 2
        heading = "".join(f"{letter:>{width}}" for letter in letters)
        lines = [f"{'class':{name_width}}   images  accuracy" + (f"  taken for{heading}" if fits else "")]
        accuracies = self.class_accuracy()
        for true in range(len(self.classes)) if fits else accuracies:
            accuracy = f"{accuracies[true]:.2f}%" if true in accuracies else "-"
            lines.append(f"{self.classes[true]:{name_width}}{self.images[true]:9,}{accuracy:>10}")
            if fits:
                lines[-1] += f"{letters[true]:>11}" + "".join(f"{count:{width}}" for count in self._counts(true))
        if not fits and (mistakes := self.mistakes()[:PRINTED_PAIRS]):
            lines += ["", "The commonest mistakes; --out FILE.csv writes the whole matrix:"]
            lines += [f"{n:7,}  {self.classes[true]} taken for {self.classes[taken]}" for true, taken, n in mistakes]
        return "\n".join(lines)

    def _counts(self, true: int) -> list[int]:
        return [self.pairs[true, predicted] for predicted in range(len(self.classes))]
