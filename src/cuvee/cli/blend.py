"""`cuvee blend`"""

import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from cuvee.cli.display import print_lines, show_json, show_notes, show_progress, show_table
from cuvee.cli.options import Json, Reading, Scheduler, Seed, Threads, get_read_keywords
from cuvee.cli.secondary_tables import omit_source_keywords
from cuvee.cli.sources import OutputTable, OverwriteTable, TableSource, resolve_output
from cuvee.errors import CuveeError
from cuvee.recommender.remote import on_cluster
from cuvee.tables import check_output
lazy from cuvee import tables
lazy from cuvee.blend import Blender, paper_ensemble
lazy from cuvee.table_blend import TableBlend, blend_table
lazy from cuvee.table_blend.columns import append_column
lazy from cuvee.tables.sources import open_table


def blend(
    probe: TableSource | None = None,
    /,
    *,
    target: str | None = None,
    apply: TableSource | None = None,
    out: TableSource | None = None,
    out_table: OutputTable = None,
    overwrite_table: OverwriteTable = False,
    ids: Annotated[tuple[str, ...], Parameter(name="--id")] = (),
    blender: str | None = None,
    save: Path | None = None,
    load: Path | None = None,
    seed: Seed = 0,
    threads: Threads = None,
    scheduler: Scheduler = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Blend external predictions: each numeric column of PROBE but the target is an input.

    Args:
        probe: A table of true values, and of predictions by models that did not see them.
        target: The column of true values.
        apply: A table with the same inputs. Its rows go to --out, plus the column `prediction`.
        out: A .csv or .parquet file, or a database URL.
        ids: A numeric column that is not an input, such as a user's id. May be repeated.
        blender: `Stack` (the default), `Ridge` or another blender; `kdd2010`; or a TOML file.
        save: A file to save the trained blender in.
        load: A file from --save, to use instead of PROBE.
    """
    if load and (probe or target or ids or blender):
        raise CuveeError("--load replaces PROBE, --target, --id and --blender")
    if not load and not (probe and target):
        raise CuveeError("give PROBE and --target, or a saved blender with --load")
    if bool(apply) != bool(out):
        raise CuveeError("--apply and --out must be given together")
    if isinstance(out, Path) and save and out.resolve() == save.resolve():
        raise CuveeError("--out and --save name the same file")
    sources = [probe, apply, load, blender]
    output = resolve_output(out, out_table, overwrite_table, sources)
    if save:
        check_output(save, sources)

    with show_progress(threads), on_cluster(scheduler), ExitStack() as cleanup:
        keywords, applied = get_read_keywords(read_options), None
        apply_keywords = keywords if load else omit_source_keywords(keywords)
        options = tables.ReadOptions.from_keywords(apply_keywords)
        queries = cleanup.enter_context(open_table(apply, options)) if apply else None
        if queries is not None and "prediction" in queries.columns:
            raise CuveeError(f"{apply} already has a column named prediction; rename it")
        if load:
            fitted = TableBlend.load(load)
        else:
            config = _resolve_blender(blender or "Stack")
            fitted = blend_table(probe, str(target), blender=config, ids=ids, seed=seed, **keywords)
        if save:
            fitted.save(save)
        if queries is not None and output is not None:
            predictions = fitted.predict(queries, decimal=options.decimal)
            rmse = fitted.compute_rmse(queries, predictions, decimal=options.decimal)
            tables.write_table(append_column(queries, "prediction", predictions), output)
            applied = {"rows": len(predictions), "rmse": rmse}

    scores, inputs = fitted.scores().to_dicts(), fitted.contributions().to_dicts()
    if json:
        show_json({"blenders": scores, "inputs": inputs, "applied": applied, "notes": fitted.notes})
        return
    show_table(_format_scores(scores), "Blenders, on held-out rows; the last is in use")
    show_table(inputs, "Inputs; the contribution is the rise in RMSE when one is shuffled")
    if applied:
        score = "" if applied["rmse"] is None else f" Their RMSE is {applied['rmse']:.4f}."
        print_lines("", f"Wrote {applied['rows']:,} predictions to {output}.{score}")
    show_notes(fitted.notes)


def _format_scores(scores: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop the empty columns."""
    keys = [key for key in scores[0] if any(row[key] is not None for row in scores)]
    return [{key.replace("_rmse", " so far"): row[key] for key in keys} for row in scores]


def _resolve_blender(name: str) -> Blender:
    if name == "kdd2010":
        return paper_ensemble()
    if not name.lower().endswith(".toml"):
        return Blender.from_dict({"type": name[:1].upper() + name[1:]})
    try:
        return Blender.from_dict(tomllib.loads(Path(name).read_text("utf-8-sig")))
    except (OSError, ValueError, RecursionError) as error:
        raise CuveeError(f"{name}: {error}") from None
