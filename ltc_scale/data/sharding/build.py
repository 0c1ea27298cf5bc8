"""From a source to a finished shard folder."""

from collections.abc import Collection
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding import MAX_UNREADABLE_PERCENT, SHORTER_SIDE
from ltc_scale.data.sharding.catalogue import Catalogue, Plan
from ltc_scale.data.sharding.output import Journal, claimed, refuse_foreign, remove_leftovers, split_stem
from ltc_scale.data.sharding.ranges import DomainRanges
from ltc_scale.data.sharding.sources import read_source
from ltc_scale.data.sharding.sources.tables.scratch import Scratch
from ltc_scale.data.sharding.splits import SplitWriter, make_record
from ltc_scale.data.sharding.summary import account_for_unreadable, summarise
from ltc_scale.errors import UserError
from ltc_scale.images.finding import check_options
from ltc_scale.images.workers import Workers
from ltc_scale.progress import Progress


def build_shards(
    source: str | Path | Catalogue,
    out: str | Path,
    *,
    at_hand: Path | None = None,
    unlabelled: Collection[str] = (),
    shorter_side: int = SHORTER_SIDE,
    max_unreadable_percent: float = MAX_UNREADABLE_PERCENT,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Manifest:
    """Do what `ltc-scale shard SOURCE OUT` does; `at_hand` is its `--from`. Only a `str` can name a recipe.

    Images made by a program need not touch the disk. Give each a file name of its own, which decides its place in the
    shuffle, and a class name or None:

        catalogue = Catalogue()
        catalogue.add("sketch", "train", MemoryFile(png_bytes, "0001.png"), "cat")
        ...
        build_shards(catalogue, out, quiet=True)
    """
    if shorter_side < 1:
        raise UserError(f"--shorter-side is {shorter_side}. Give a positive number of pixels.")
    check_options(max_unreadable_percent, workers)
    out, progress, scratch = Path(out), Progress(quiet), Scratch(Path(out))
    try:
        refuse_foreign(out)
        if not isinstance(source, Catalogue):
            source = read_source(source, at_hand, out, overwrite, progress, scratch)
        plan = source.plan(unlabelled)
        manifest = Manifest(classes=plan.classes, domains=plan.domains, splits={}, shorter_side=shorter_side)
        with claimed(out), closing(Workers(workers)) as pool:
            ranges, writers = DomainRanges(plan, pool, progress), {}
            for (domain, split), samples in plan.samples.items():
                stem = split_stem(plan.domains.index(domain), domain, split)
                writers[domain, split] = SplitWriter(out, stem, domain, samples, shorter_side, ranges.by_domain)
            _take_over_earlier_run(out, plan, writers.values(), overwrite, ranges)
            ranges.measuring(partial(_write_remaining, out, writers.values(), shorter_side, pool, progress))
            unreadable = account_for_unreadable(out, writers, max_unreadable_percent)
            for (domain, split), writer in writers.items():
                manifest.splits.setdefault(domain, {})[split] = writer.finish()
            remove_leftovers(out, manifest)
            manifest.pixel_ranges = dict(sorted(ranges.by_domain.items()))
            if not (out / Manifest.FILE).exists():
                manifest.save(out)
    except OSError as error:
        raise UserError(
            f"{error.filename or out}: {error.strerror or error}. Put that right and run the same command: "
            "it goes on from where it stopped."
        ) from None
    finally:
        scratch.close()
    if not quiet:
        print(summarise(out, manifest, [*plan.notes, *ranges.notes, *unreadable]))
    return manifest


def _take_over_earlier_run(
    out: Path, plan: Plan, writers: Collection[SplitWriter], overwrite: bool, ranges: DomainRanges
) -> None:
    """Keep the tars that this run would write again, and withdraw the manifest if any is to change."""
    earlier = Journal.load(out).tars if (out / Journal.FILE).exists() else {}
    unchanged = {}
    if earlier:
        total = sum(tars[-1].stop for tars in earlier.values() if tars)
        with ranges.progress.bar("Checking earlier work", total) as bar:
            for writer in writers:
                check = partial(writer.take_over, earlier.get(writer.stem, []), ranges.pool, bar.update)
                unchanged[writer.stem] = ranges.measuring(check)
    if not (out / Manifest.FILE).exists():
        return
    finished = Manifest.load(out)
    same = earlier and unchanged == earlier and (finished.classes, finished.domains) == (plan.classes, plan.domains)
    if not same and not overwrite:
        raise UserError(
            f"{out} holds finished shards of other images, labels or settings, which a run may depend on. "
            "Give another folder, or add --overwrite."
        )
    if not same or any(writer.done < len(writer.samples) for writer in writers):
        (out / Manifest.FILE).unlink()


def _write_remaining(
    out: Path, writers: Collection[SplitWriter], shorter_side: int, pool: Workers, progress: Progress
) -> None:
    total, done = sum(len(writer.samples) for writer in writers), sum(writer.done for writer in writers)
    journal = Journal()
    journal.tars = {writer.stem: writer.tars for writer in writers}  # The writers' own lists, which grow.
    journal.save(out)
    # One stream over all the splits, so that the workers do not wait at the end of each.
    results = pool.map(partial(make_record, shorter_side=shorter_side), chain(*(each.remaining() for each in writers)))
    with progress.bar("Sharding", total, done=done) as bar:
        for writer in writers:
            for _ in writer.write(results, bar.update):
                journal.save(out)
