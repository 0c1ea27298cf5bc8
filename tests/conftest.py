"""Fixtures for tests that run the real trainer: tiny shards, and ways to start it."""

import csv
import io
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image
from safetensors.torch import save_file

from harness.forked_job import ForkedJob
from ltc_scale import cli
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import open_split
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.distributed.launchers import local_ranks

ROOT = Path(__file__).parents[1]
CLASSES = ["across", "down", "rising", "falling"]
DOMAINS = {"blue": (0.2, 0.3, 1), "green": (0.2, 1, 0.3), "red": (1, 0.3, 0.2)}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
# Launchers and the programs that they start are found on PATH, and test processes share the cores.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from ltc_scale.distributed.devices import find_gpus

        if not find_gpus().usable:
            pytest.skip("no CUDA device")


def stripes(label, tint, generator):
    y, x = np.mgrid[:32, :32]
    wave = np.sin([y, x, (x + y) * 0.7, (x - y) * 0.7][label] * 0.8 + generator.uniform(0, 6))
    pixels = (wave[:, :, None] + 1) * 100 * tint + generator.uniform(0, 50, (32, 32, 3))
    buffer = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture(scope="session")
def make_shards():
    """Stripes in four directions, a tint to each domain. `target_class` renames the class of red's nth image."""

    def make(out, target_class=lambda number, name: name):
        catalogue, generator = Catalogue(), np.random.default_rng(0)
        for order, (domain, tint) in enumerate(DOMAINS.items()):
            for split, count in [("train", 48 - 5 * order), ("test", 23)]:
                for number in range(count):
                    file = MemoryFile(stripes(number % 4, tint, generator), f"{split}{number}.png")
                    name = CLASSES[number % 4]
                    catalogue.add(domain, split, file, target_class(number, name) if domain == "red" else name)
        build_shards(catalogue, out, workers=1, quiet=True)
        return out

    return make


@pytest.fixture(scope="session")
def shards(make_shards, tmp_path_factory):
    """Shared by all tests: copy it before changing it."""
    return make_shards(tmp_path_factory.mktemp("shards") / "stripes")


@pytest.fixture(scope="session")
def tiny(shards):
    """Settings for a run of a few seconds, less `run.dir`. Later settings on a command line win."""
    return [
        *(f"data.shards={shards}", "data.target=red", "model.backbone=digits_small", "train.batch_per_domain=4"),
        *("train.steps=40", "train.evaluations=2", "train.log_every=1", "monitoring.port=null"),
        *("train.compile=false", "train.capture=false"),
    ]


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            return listener.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def start_ranks():
    """Start `python ARGUMENTS` as real ranks with no launcher between, which spares each test its start-up."""

    def start(world, *arguments, **options):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
        return [
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | variables,
                **output | options,
            )
            for variables in local_ranks(world)
        ]

    return start


@pytest.fixture(scope="session")
def run_ranks(start_ranks):
    """Run `python ARGUMENTS` on real ranks to a clean end, and return what they printed."""

    def run(world, *arguments):
        ranks = start_ranks(world, *arguments)
        try:
            output = "".join(rank.communicate(timeout=600)[0] for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.returncode for rank in ranks] == [0] * world, output
        return output

    return run


@pytest.fixture(scope="session")
def finished_run(run_ranks, tiny, tmp_path_factory):
    """The folder of an unbroken one-rank run of `tiny`. Shared by all tests: copy it before changing it."""
    folder = tmp_path_factory.mktemp("runs") / "finished"
    run_ranks(1, "launch/train.py", *tiny, f"run.dir={folder}")
    return folder


@pytest.fixture(scope="session")
def frozen_settings(run_command, tiny, tmp_path_factory):
    """Settings for a quick run on frozen features, less data and `run.dir`. The backbone has learnt the stripes."""
    from ltc_scale.config.automatic import resolve
    from ltc_scale.config.loading import load_config
    from ltc_scale.training.earlier_model import first_backbone, with_settings_of_start

    # `tiny` alone is too short to learn the stripes in every precision.
    run = tmp_path_factory.mktemp("stripes") / "run"
    run_command("train", *tiny, "train.batch_per_domain=8", "train.steps=120", f"run.dir={run}")
    config = resolve(with_settings_of_start(load_config(None, [f"model.start_from={run}"])), gpu=False)
    weights = first_backbone(config, True).network.state_dict()
    save_file(weights, file := tmp_path_factory.mktemp("weights") / "stripes.safetensors")
    return [
        *("model.backbone=digits_small", f"model.pretrained={file}", "train.finetune=false", "train.steps=30"),
        *("train.evaluations=1", "monitoring.port=null"),
    ]


@pytest.fixture(scope="session")
def run_command():
    """Run `ltc-scale WORDS` on forked ranks, check its status, and return what it printed."""

    def run(*words, world=1, status=0, prepare=None):
        with ForkedJob(world, words, prepare) as job:
            assert job.wait() == [status] * world and "Traceback" not in job.output, job.output
            return job.output

    return run


@pytest.fixture(scope="session")
def frozen_run(run_command, frozen_settings, shards, tmp_path_factory):
    """The folder of a run on frozen features, whose cache lies beside it. Shared by all tests."""
    folder = tmp_path_factory.mktemp("frozen")
    paths = [f"data.shards={shards}", f"run.dir={folder / 'run'}", f"data.features={folder / 'cache'}"]
    run_command("train", *frozen_settings, "data.target=red", *paths)
    return folder / "run"


@pytest.fixture(scope="session")
def photos(shards, tmp_path_factory):
    """The target's test images as CLASS/NUMBER.png."""
    folder, manifest = tmp_path_factory.mktemp("photos"), Manifest.load(shards)
    images = open_split(shards, manifest, "red", "test")
    for number, content in enumerate(images.read(np.arange(len(images)))):
        path = folder / manifest.classes[images.labels[number]] / f"{number:02}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    return folder


@pytest.fixture
def command(capsys):
    """Run `ltc-scale WORDS`, check its status, and return what it printed."""

    def run(*words, status=0):
        found = cli.main(list(map(str, words)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


@pytest.fixture
def predict(command):
    return lambda *words: list(csv.DictReader(io.StringIO(command("predict", *words, "--workers=1").out)))
