"""From a source to a finished shard folder."""

from contextlib import closing
from pathlib import Path

from ltc_scale.data.images import find_images
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.folders import add_folders
from ltc_scale.data.sharding.output import Journal, claimed, split_stem
from ltc_scale.data.sharding.splits import SplitWriter
from ltc_scale.data.sharding.workers import Workers


def build_shards(source: str | Path, out: Path, *, shorter_side: int = 320) -> Manifest:
    root, catalogue, journal = Path(source), Catalogue(), Journal()
    add_folders(catalogue, (DiskFile(root, str(path.relative_to(root))) for path in find_images(root)))
    plan = catalogue.plan()
    domains = sorted(catalogue.entries)
    manifest = Manifest(classes=plan.classes, domains=domains, splits={}, shorter_side=shorter_side)
    with claimed(out), closing(Workers(None)) as workers:
        for (domain, split), samples in plan.samples.items():
            writer = SplitWriter(out, split_stem(domains.index(domain), domain, split), samples, shorter_side, workers)
            journal.tars[writer.stem] = writer.tars
            for _ in writer.write(lambda count: None):
                journal.save(out)
            manifest.splits.setdefault(domain, {})[split] = writer.finish()[0]
        manifest.save(out)
    return manifest
