"""`cuvee predict`"""

import sys
from pathlib import Path

lazy import polars as pl

from cuvee.cli.display import show_json, show_progress
from cuvee.cli.options import Flag, History, Json, Reading, Threads, get_read_keywords
from cuvee.cli.sources import OutputTable, OverwriteTable, TableSource, resolve_output
from cuvee.errors import CuveeError
lazy from cuvee import tables
lazy from cuvee.recommender.model import load


def predict(
    model: Path,
    pairs: TableSource,
    /,
    *,
    history: History = None,
    interval: float | None = None,
    probabilities: Flag = False,
    at_least: float | None = None,
    score: Flag = False,
    repeats: Flag = False,
    out: TableSource | None = None,
    out_table: OutputTable = None,
    overwrite_table: OverwriteTable = False,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Predict ratings: the rows of PAIRS in order, plus the column `prediction`.

    A model of implicit feedback predicts no ratings, and adds the column `score` instead.

    Args:
        model: A model file.
        pairs: A table of users and items, with optional times.
        interval: Add the columns `lower` and `upper`, which cover this fraction of the ratings.
        probabilities: Add a column with the probability of each rating level.
        at_least: Add a column with the probability of this rating or a higher one.
        score: Add the score that `cuvee recommend` ranks by, instead of a rating.
        repeats: Give the scores of `cuvee recommend --repeats`.
        out: A .csv or .parquet file, or a database URL; by default, CSV on standard output.
    """
    output = resolve_output(out, out_table, overwrite_table, [model, pairs, history])
    with show_progress(threads):
        queries = tables.read_pairs(pairs, **get_read_keywords(read_options))
        recommender = load(model)
        has_rating_options = interval is not None or probabilities or at_least is not None
        if score and has_rating_options:
            raise CuveeError("--score excludes --interval, --probabilities and --at-least")
        if score or (recommender.predictor is None and not has_rating_options):
            scores = recommender.score(queries, history=history, repeats=repeats)
            columns = pl.DataFrame({"score": scores}, nan_to_null=True)
        elif repeats:
            raise CuveeError("--repeats applies to ranking scores; add --score")
        else:
            result = recommender.predict(
                queries,
                history=history,
                interval=interval,
                probabilities=probabilities,
                at_least=at_least,
            )
            columns = result if has_rating_options else pl.DataFrame({"prediction": result})
        for name in columns.columns:
            if name in queries.table.columns:
                raise CuveeError(f"{pairs} already has a column named {name}; rename it")
        table = queries.table.hstack(columns)
    if output is not None:
        tables.write_table(table, output)
    if json and output is not None:
        show_json({"out": str(output)})
    elif json:
        keys = {"prediction": "predictions", "score": "scores"}
        show_json(columns.rename(keys, strict=False).to_dict(as_series=False))
    elif output is None:
        tables.write_csv(table, sys.stdout.buffer)
