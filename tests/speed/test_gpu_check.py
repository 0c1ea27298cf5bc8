from benchmarks import gpu_check
from benchmarks.gpu_check import ROOT, Part, page, run_together


def test_a_part_that_crashes_or_hangs_hides_no_other():
    programs = {
        "crash": "import os; print('before', flush=True); os.abort()",
        "hang": "import time; time.sleep(3600)",
        "fail": "import os; raise SystemExit(os.getcwd() + '/file')",
        "pass": "print('150 images/s')",
    }
    outcomes = run_together([Part(name, ["-c", program]) for name, program in programs.items()], seconds=4)
    assert [each.verdict for each in outcomes] == ["killed by SIGABRT", "out of time", "FAILED", "passed"]
    text = page("A card", dict(zip(programs, outcomes, strict=True)))
    assert "before" in text and "150 images/s" in text and "./file" in text and str(ROOT) not in text


def test_every_gpu_test_is_in_a_part():
    checked = [ROOT / word for part in gpu_check.TOGETHER for word in part.arguments if word.startswith("tests/")]
    marked = [file for file in ROOT.glob("tests/**/test_*.py") if "@pytest.mark" + ".gpu" in file.read_text()]
    assert marked and all(any(file.is_relative_to(path) for path in checked) for file in marked)
