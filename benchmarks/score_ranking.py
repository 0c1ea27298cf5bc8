"""How well the label-free target score ranks finished runs of one task by their true accuracy."""

import argparse
from collections import defaultdict
from pathlib import Path

from scipy.stats import spearmanr

from ltc_scale.runs.cards import Result

FEWEST_RUNS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    tasks = defaultdict(list)
    for folder in parser.parse_args().runs:
        if (folder / Result.FILE).exists() and (result := Result.load(folder)).target_accuracy is not None:
            tasks[result.target, result.target_images].append((result.target_score, result.target_accuracy))
    print("| Target | Runs | Accuracies | Spearman's ρ | Accuracy of the best-scored run |\n|---|---|---|---|---|")
    for (target, _), runs in tasks.items():
        if len(runs) >= FEWEST_RUNS:
            scores, accuracies = zip(*runs, strict=True)
            span, correlation = f"{min(accuracies):.1f} to {max(accuracies):.1f}", spearmanr(scores, accuracies)[0]
            print(f"| {target} | {len(runs)} | {span} | {correlation:.2f} | {max(runs)[1]:.1f} |")


if __name__ == "__main__":
    main()
