"""Writing a source into a new store."""

from dataclasses import dataclass, replace

from chunkflow.base.errors import SourceError
from chunkflow.base.progress import progress_bar
from chunkflow.base.workers import Executor, Workers
from chunkflow.cluster.connection import Connection
from chunkflow.conversion.copy import Copier
from chunkflow.conversion.options import ExtentChoice, wishes
from chunkflow.conversion.plan import ConversionPlan, plan_conversion
from chunkflow.conversion.report import ConversionReport, report_of
from chunkflow.conversion.selection import (
    Patterns,
    dataset_of,
    find_unreadable,
    refusal,
    without,
    without_optional,
)
from chunkflow.conversion.shuffling import shuffled
from chunkflow.conversion.storing import for_matrices, storable
from chunkflow.io.paths import AnyPath, is_remote
from chunkflow.memory.ledger import Ledger
from chunkflow.model.forms import Json
from chunkflow.model.tree import Source
from chunkflow.store.packs import packed
from chunkflow.store.spec.documents import documents
from chunkflow.store.write.amendment import Amendment
from chunkflow.store.write.target import Target
from chunkflow.transforms.matrices import with_matrices_as_groups


@dataclass(frozen=True)
class Settings:
    """How a source is written, as the keywords of `convert` have it."""

    ledger: Ledger
    connection: Connection | None = None
    progress: bool | None = False
    chunks: ExtentChoice = None
    shards: ExtentChoice = None
    compression: str = "auto"
    seed: int | None = None
    """That of a shuffle."""
    shuffle_columns: Patterns = None
    pack: bool = False
    skip_unreadable: bool = False


def readable_part(chosen: Source, settings: Settings) -> Source:
    readable = without_optional(chosen)
    unreadable = find_unreadable(readable, packs=settings.pack)
    if unreadable and not settings.skip_unreadable:
        raise refusal(chosen, unreadable)
    return storable(without(readable, unreadable))


def planned(chosen: Source, target: AnyPath, settings: Settings) -> ConversionPlan:
    source, ledger = readable_part(chosen, settings), settings.ledger
    chunks = for_matrices(source, wishes(settings.chunks, source.arrays, "chunks"), are_chunks=True)
    shards = for_matrices(
        source, wishes(settings.shards, source.arrays, "shards"), are_chunks=False
    )
    if settings.seed is not None:
        source = shuffled(source, settings.seed, settings.shuffle_columns)
    source = with_matrices_as_groups(source, ledger.limit)
    if settings.pack:
        source = packed(source)
        chunks |= dict.fromkeys(source.below(source.record["pack"]), 1)
    uploads = is_remote(target)
    return plan_conversion(source, chunks, shards, settings.compression, ledger, uploads=uploads)


def copy_files(chosen: Source, store: Target, settings: Settings, notes: Json) -> ConversionReport:
    """A stopped run of this can be resumed. `notes` are for the root's record."""
    plan = planned(chosen, store.path, settings)
    with settings.ledger.reserve(lambda _: plan), store.building(job := plan.job()):
        copier = copied(plan, store, settings)
        if plan.job() != job:
            raise SourceError(f"{chosen.location} changed while it was read. Convert it again.")
        return finished(plan, copier, chosen, store, settings, notes)


def copied(plan: ConversionPlan, site: Target | Amendment, settings: Settings) -> Copier:
    """Write the shards, with the plan's memory reserved."""
    work = sum(each.nbytes * (2 if each.tile else 1) for each in plan.arrays)
    with (
        progress_bar("Converting", work, settings.progress) as advance,
        Workers(plan.threads, patient=True) as workers,
    ):
        executor: Executor = workers
        if settings.connection:
            paths, budget = [*plan.source.files, site.probe()], settings.ledger.limit
            executor = settings.connection.executor(paths, budget, plan.task_nbytes)
        (copier := Copier(site, workers, executor, advance)).copy(plan)
    return copier


def finished(
    plan: ConversionPlan,
    copier: Copier,
    chosen: Source,
    store: Target,
    settings: Settings,
    notes: Json,
) -> ConversionReport:
    sound = _without_damage(plan, copier, store, settings.skip_unreadable)
    storage = {e.path: copier.storage(e) for e in plan.arrays if e.path in sound.nodes}
    stored = store.finish(documents(sound, plan.keys, storage), sound.record | notes)
    return replace(
        report_of(plan, sound, chosen, store.path),
        stored_bytes=stored,
        reused_shards=copier.reused,
        started_over=store.started_over,
    )


def _without_damage(plan: ConversionPlan, copier: Copier, store: Target, skip: bool) -> Source:
    """Drop the datasets whose damage showed only as they were copied."""
    source = plan.source
    damaged = {
        dataset_of(source, p): copier.damaged[p] for p in source.arrays if p in copier.damaged
    }
    for path in damaged:
        store.discard(plan.keys[path])
    reasons = {f"/{path}": reason for path, reason in damaged.items()}
    if reasons and not skip:
        raise refusal(source, reasons)
    return without(source, reasons)
