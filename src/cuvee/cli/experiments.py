"""`cuvee experiments`"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from cyclopts import Parameter

from cuvee.cli.display import print_lines, show_json, show_notes, show_progress
from cuvee.cli.options import Flag, Holdout, Json, Reading, Seed, Threads, get_read_keywords
from cuvee.cli.secondary_tables import omit_source_keywords
from cuvee.cli.sources import TableSource
from cuvee.errors import CuveeError
from cuvee.tables import check_output
lazy from cuvee import progress, tables
lazy from cuvee.ensemble.folds import get_default_holdout
lazy from cuvee.experiments import Study, select_experiments
lazy from cuvee.experiments.qualifying import (
    extract_qualifying_pairs,
    hold_out_qualifying_set,
    read_qualifying_ratings,
)


def experiments(
    data: TableSource,
    /,
    *,
    out: Path,
    only: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    qualifying: TableSource | None = None,
    qualifying_pairs: TableSource | None = None,
    holdout: Holdout = None,
    folds: int = 1,
    paper_counts: Flag = False,
    workdir: Path | None = None,
    seed: Seed = 0,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Rerun the experiments of the blending paper and the factorization note.

    Args:
        data: A table of ratings.
        out: The directory for each experiment's table (NAME.md) and plot (NAME.svg).
        only: Some of costs, predictors, weights, bins, networks, trees, ensemble, kernel,
            neighbours, qualifying, optimisers, gradient, factors, layout, biases and support.
        qualifying: Ratings to use as the qualifying set. By default it is held out of the data.
        qualifying_pairs: Pairs to take out of the data as the qualifying set, such as the Netflix
            Prize's probe.txt.
        folds: The folds of held-out rows that the blenders train on, from 1 to 10.
        paper_counts: Use the paper's numbers of bags, epochs, leaves and models. This is slow.
        workdir: A directory that caches the fitted predictors for later runs.
    """
    if qualifying and qualifying_pairs:
        raise CuveeError("give --qualifying or --qualifying-pairs, not both")
    with show_progress(threads), TemporaryDirectory(prefix="cuvee-") as temporary_directory:
        selected = select_experiments(only or ())
        _prepare_directory(out, list(selected), [data, qualifying, qualifying_pairs])
        keywords = get_read_keywords(read_options)
        ratings = tables.read(data, **keywords)
        strategy = holdout or get_default_holdout(ratings)
        if source := qualifying or qualifying_pairs:
            split = read_qualifying_ratings if qualifying else extract_qualifying_pairs
            ratings, qualifying_set = split(ratings, source, **omit_source_keywords(keywords))
        else:
            ratings, qualifying_set = hold_out_qualifying_set(ratings, strategy != "random", seed)
        cache_directory = workdir or Path(temporary_directory)
        study = Study(ratings, qualifying_set, strategy, cache_directory, seed, paper_counts, folds)
        show_notes([*ratings.notes, study.describe_split()])
        results = {}
        for name, run_experiment in selected.items():
            with progress.track_task(f"Experiment: {name}"):
                results[name] = run_experiment(study)
            results[name].write_files(out, name)
    if json:
        show_json(
            {name: {"note": result.note, "rows": result.rows} for name, result in results.items()}
        )
    else:
        for result in results.values():
            print_lines(*result.to_markdown(), "")


def _prepare_directory(directory: Path, names: list[str], inputs: list[object]) -> None:
    try:
        directory.mkdir(exist_ok=True)
    except OSError as error:
        raise CuveeError(f"cannot create the directory {directory}: {error.strerror}") from None
    for name in names:
        check_output(directory / f"{name}.md", inputs)
        check_output(directory / f"{name}.svg", inputs)
