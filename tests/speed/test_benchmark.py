import json

from benchmarks import time_to_accuracy
from benchmarks.speed.__main__ import main


def test_the_benchmark_measures_every_contender_and_leaves_only_its_figures(ranks, tmp_path, capsys):
    out = tmp_path / "runs" / "bench.json"
    quick = [
        "--workload=digits_small",
        "--windows=1",
        "--turns=2",
        "train.compile=false",
        "--skip=tuned_pytorch_compiled",
        "train.batch_per_domain=2",
    ]
    main([*quick, "--turns=2", "train.compile=false", f"--out={out}"])
    figures, table = json.loads(out.read_text()), capsys.readouterr().out
    assert (figures["device"] == "cpu") != ranks.on_gpu
    workload = figures["workloads"]["digits_small"]
    assert (workload["images_per_step"], workload["views_per_step"]) == (10, 12)
    for name in ("ours", "tuned_pytorch", "papers_way", "limit"):
        assert len(workload["contenders"][name]["end_to_end"]["steps"]) == 2
        assert figures["end_to_end"][name] > 0
        assert figures["step_alone"][name] > 0
        assert f"| `{name}`" in table
    precisions = [workload["contenders"][name]["notes"][0] for name in ("ours", "tuned_pytorch")]
    assert precisions[0] == precisions[1]
    assert list(out.parent.iterdir()) == [out]


def test_time_to_accuracy_ends_at_the_first_length_that_reaches_the_goal(tiny, capsys):
    time_to_accuracy.main([*tiny, "--recipe=papers_losses", "--goal=1", "--steps=9", "--steps=3"])
    name, seconds, _, steps, accuracy = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, steps) == ("`papers_losses`", "3") and "over" not in seconds and accuracy.endswith("% of 23")
