"""`cuvee fit`"""

import time
from pathlib import Path
from typing import Any

from cuvee.cli.display import print_lines, show_json, show_notes, show_progress, show_table
from cuvee.cli.options import (
    Flag,
    Hidden,
    Holdout,
    Items,
    Json,
    Reading,
    Scheduler,
    Seed,
    Threads,
    Users,
    Without,
    get_read_keywords,
)
from cuvee.cli.sources import TableSource
from cuvee.errors import CuveeError
from cuvee.recommender.remote import on_cluster
from cuvee.tables import check_output, lock_output
lazy from cuvee import cluster, progress, tables
lazy from cuvee.data.profile import describe_ratings
lazy from cuvee.recommender.fit import find_recipe
lazy from cuvee.recommender.fit import fit as fit_recommender
lazy from cuvee.recommender.model import Recommender, load


def fit(
    data: TableSource,
    /,
    *,
    out: Path,
    recipe: str = "default",
    holdout: Holdout = None,
    items: Items = None,
    users: Users = None,
    text_encoder: str | None = None,
    hidden: Hidden = None,
    without: Without = None,
    event_store: str | None = None,
    erasures_from: Path | None = None,
    workdir: Path | None = None,
    report: Path | None = None,
    seed: Seed = 0,
    threads: Threads = None,
    scheduler: Scheduler = None,
    partitioned: Flag = False,
    partitions: int | None = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Fit a blend of models, save it, and print its validation metrics.

    Args:
        data: A file, directory or database of ratings or events.
        out: The model file to write.
        recipe: fast, default, best, kdd2010, a model's name, or a TOML file.
        text_encoder: A sentence-transformers model that embeds the text of --items: its name on the
            Hugging Face Hub, or its directory. It requires the neural extra.
        event_store: The path or URL of a server's event store, whose events join DATA.
        erasures_from: A model file whose erased users stay erased; by default, an existing --out.
        workdir: A directory that caches each trained base model, to resume or extend a fit.
        report: Also write an HTML page about the model, as `cuvee report` does.
        partitioned: DATA is a directory of Parquet files, which stay on the workers of --scheduler.
            The recipe is one factor model.
        partitions: The approximate number of user partitions for --partitioned.
    """
    start_time = time.perf_counter()
    inputs = [data, recipe, items, users, hidden, without, event_store]
    check_output(out, inputs)
    if report:
        check_output(report, inputs, [".html"])
        if report.resolve() == out.resolve():
            raise CuveeError(f"cannot write {report}: it is also --out")
    side_tables: dict[str, Any] = {
        "items": items,
        "users": users,
        "hidden": hidden,
        "without": without,
    }
    if partitioned:
        _validate_partitioned_options(
            data,
            scheduler,
            event_store=event_store,
            holdout=holdout,
            text_encoder=text_encoder,
            workdir=workdir,
            **side_tables,
        )
    elif partitions is not None:
        raise CuveeError("--partitions needs --partitioned")
    # The lock keeps a concurrent update from erasing a user that this fit would then restore.
    with show_progress(threads), lock_output(out):
        recipe_or_preset = find_recipe(recipe)
        earlier_erasures = _find_earlier_erasures(out)
        erasures_from = erasures_from or earlier_erasures
        if partitioned:
            if erasures_from:
                raise CuveeError(f"--partitioned cannot apply the erasures of {erasures_from}")
            assert isinstance(data, Path)
            model = cluster.fit_partitioned(
                data,
                recipe_or_preset,
                client=scheduler,
                partitions=partitions,
                seed=seed,
                **get_read_keywords(read_options),
            )
            show_notes([repr(model.ratings)[1:-1] + ".", *model.ratings.notes])
        else:
            with on_cluster(scheduler):
                with progress.track_task("Reading"):
                    ratings = tables.read(data, **side_tables, **get_read_keywords(read_options))
                show_notes([describe_ratings(ratings)[0], *ratings.notes])
                model = fit_recommender(
                    ratings,
                    recipe_or_preset,
                    holdout=holdout,
                    text_encoder=text_encoder,
                    seed=seed,
                    workdir=workdir,
                    event_store=event_store,
                    erasures_from=erasures_from,
                )
        model.save(out)
        if report:
            model.report(report)
    seconds = time.perf_counter() - start_time
    if json:
        show_json({"model": out, "seconds": seconds, **summarize_fit(model)})
    else:
        if not partitioned:
            show_summary(model)
        print_lines("", f"Saved {out} after {seconds:.1f} s.")


def _find_earlier_erasures(path: Path) -> Path | None:
    """Return `path` if it holds a model with erasures.

    Raises:
        CuveeError: The file is no model and has another suffix, so replacing it would lose data.
    """
    if not (path.is_file() and path.stat().st_size):
        return None
    try:
        state = load(path).update_state
    except CuveeError as error:
        if path.suffix.lower() not in ("", ".cuvee"):
            raise CuveeError(f"--out would replace another file: {error}") from None
        progress.log_message(f"No earlier erasures are applied: {error}")
        return None
    return path if state and len(state.erasure_times) else None


def _validate_partitioned_options(
    data: object, scheduler: str | None, **unsupported: object
) -> None:
    if not isinstance(data, Path):
        raise CuveeError("--partitioned requires a directory of Parquet files, not a database")
    if scheduler is None:
        raise CuveeError("--partitioned needs --scheduler")
    if names := [name for name, value in unsupported.items() if value is not None]:
        raise CuveeError(f"--{names[0].replace('_', '-')} cannot be combined with --partitioned")


def summarize_fit(model: Recommender) -> dict[str, Any]:
    """Return the metrics of `show_summary` and the recipe as a JSON-serializable dict."""
    lists, parts = model.list_summary, (model.ratings, model.summary, model.list_summary)
    return {
        "table": model.summary.table().to_dicts() if model.summary else [],
        "lists": lists.table().to_dicts() if lists else [],
        "lists_with_repeats": lists.table(repeats=True).to_dicts() if lists else [],
        "notes": [note for part in parts if part is not None for note in part.notes],
        "recipe": model.recipe_toml(),
    }


def show_summary(model: Recommender) -> None:
    """Print the validation metrics of the base models and the blend."""
    if model.summary:
        show_table(model.summary.table().to_dicts(), "Predicted ratings")
        print_lines(*model.summary.notes)
    elif model.predictor:
        print_lines(
            "There are too few ratings for a validation set, so the base models have equal weights."
        )
    if lists := model.list_summary:
        show_table(lists.table().to_dicts(), f"Top {lists.k}")
        if lists.with_repeats:
            show_table(lists.table(repeats=True).to_dicts(), f"Top {lists.k}, with repeats")
        print_lines(*lists.notes)
    elif ranker := model.ranker:
        print_lines(
            f"Recommendations come from {ranker.get_strategy_name()} alone, "
            "with too few held-out users to train a reranker."
        )
