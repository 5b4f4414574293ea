"""Running a backtest."""

from collections import defaultdict
from datetime import date
from typing import Any

import polars as pl

from cuvee import progress
from cuvee.backtesting.result import (
    BacktestResult,
    summarize_segments,
    summarize_systems,
    summarize_windows,
)
from cuvee.backtesting.scoring import WindowScorer
from cuvee.backtesting.systems import BUY_AGAIN, Constraints, System, build_systems
from cuvee.backtesting.windows import WindowReader
from cuvee.compute.threads import limit_threads
from cuvee.ensemble.recipe import Holdout
from cuvee.errors import CuveeError
from cuvee.ranking.fixed_lists import require_known_ids
from cuvee.ranking.rules import RuleCompiler, RulesSource, load_rules
from cuvee.recommender.fit import RecipeSource, find_recipe, fit
from cuvee.tables.ranked_lists import read_ranked_lists
from cuvee.tables.read_options import ReadOptions


def backtest(
    data: Any,
    recipe: RecipeSource = "default",
    *,
    windows: int = 4,
    days: int = 14,
    end: date | str | None = None,
    k: int = 10,
    compare: Any = None,
    only: Any = None,
    exclude: Any = None,
    rules: RulesSource = None,
    repeats: bool = False,
    items: Any = None,
    users: Any = None,
    price_col: str | None = None,
    holdout: Holdout | None = None,
    seed: int = 0,
    threads: int | None = None,
    **read_options: Any,
) -> BacktestResult:
    """Fit before each of the last windows of a log, and score the lists on that window.

    `recipe`, `items`, `users`, `holdout`, `seed` and `threads` are those of `fit`. `k`, `only`,
    `exclude`, `rules` and `repeats` are those of `recommend`, and apply to every system.

    Args:
        data: A table of events or ratings, with times.
        windows: The number of consecutive windows, each of which costs one fit.
        days: The length of a window.
        end: The day after the last window. By default, the day after the last row.
        compare: A table of lists made elsewhere: user, item, and optionally rank or score and a
            date.
        price_col: The column of unit prices in `data` or `items`, or "none". By default, a
            column that is named like one.
        **read_options: The options of `cuvee.read`, for `data`.

    Raises:
        CuveeError: An argument or a table is invalid, the log is too short, or no window has a
            user to score.
    """
    recipe, constraints = find_recipe(recipe), Constraints(k, only, exclude, load_rules(rules))
    with limit_threads(threads):
        with progress.track_task("Reading"):
            reader = WindowReader(data, items, users, price_col, read_options)
        cutoffs, notes = reader.list_cutoffs(windows, days, end), reader.notes
        # A window may lack a pinned item, so only the whole log can tell a mistyped one.
        RuleCompiler(reader.data, reader.catalogue).compile_rules(constraints.rules)
        external_lists = None
        if compare is not None:
            external_lists = read_ranked_lists(compare, ReadOptions.from_keywords(read_options))
            require_known_ids(external_lists, reader.data.users, reader.catalogue)
            notes += _describe_external_lists(external_lists, cutoffs[0])

        has_repeats = reader.data.kind == "events" and reader.data.has_repeats
        collectors = {mode: _Collector() for mode in (repeats, repeats or has_repeats)}
        with progress.track_task("Backtesting", windows) as advance:
            for cutoff in cutoffs:
                window = reader.read_window(cutoff, days)
                request = constraints.build_request(window.training)
                if len(window.test):
                    model = fit(window.training, recipe, holdout=holdout, seed=seed)
                    systems = build_systems(window, model, request, constraints, external_lists)
                    for mode, collector in collectors.items():
                        scorer = WindowScorer(window, k, model.relevance_threshold, mode)
                        collector.add_window(cutoff, systems, scorer, mode)
                advance()

    main = collectors.pop(repeats)
    if not main.tables:
        raise CuveeError(
            f"no user has a relevant item in the windows from {cutoffs[0]} on"
            + ("; give --repeats to count repeated purchases" if collectors else "")
        )
    samples, catalogue_metrics = (
        main.concatenate_tables("samples"),
        main.concatenate_tables("catalogue"),
    )
    scored_cutoffs = tuple(samples["cutoff"].unique(maintain_order=True))
    notes += [
        f"The window from {day} has no user to score."
        for day in cutoffs
        if day not in scored_cutoffs
    ]
    with_repeats = None
    if other := collectors.get(True):
        with_repeats = summarize_systems(
            other.concatenate_tables("samples"), other.concatenate_tables("catalogue")
        )
    return BacktestResult(
        k=k,
        days=days,
        cutoffs=scored_cutoffs,
        repeats=repeats,
        results=summarize_systems(samples, catalogue_metrics),
        results_with_repeats=with_repeats,
        segments=summarize_segments(samples, catalogue_metrics),
        windows=summarize_windows(samples),
        lists=main.concatenate_tables("lists"),
        notes=tuple(notes),
    )


class _Collector:
    """The lists, per-user samples and catalogue metrics of every window and system."""

    def __init__(self) -> None:
        self.tables: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)

    def add_window(
        self, cutoff: date, systems: dict[str, System], scorer: WindowScorer, repeats: bool
    ) -> None:
        for name, system in systems.items():
            if not len(scorer.user_ids) or (name == BUY_AGAIN and not repeats):
                continue
            # The messages about new users would recur for every system and window.
            with progress.use_listener(progress.Listener()):
                lists = system.recommend(scorer.user_ids, repeats)
            tables = {
                "lists": lists.cast({"user": pl.String, "item": pl.String}),
                "samples": scorer.score_users(lists),
                "catalogue": pl.DataFrame([scorer.score_catalogue(lists)]).cast(pl.Float64),
            }
            keys = pl.lit(cutoff).alias("cutoff"), pl.lit(name).alias("name")
            for kind, table in tables.items():
                self.tables[kind].append(
                    table.with_columns(*keys).select("cutoff", "name", *table.columns)
                )

    def concatenate_tables(self, kind: str) -> pl.DataFrame:
        return pl.concat(self.tables[kind])


def _describe_external_lists(lists: pl.DataFrame, first_cutoff: date) -> list[str]:
    notes = ["Lists in 'compare' that are missing or too short are filled with trending items."]
    if "time" not in lists.columns:
        notes.append(
            "The lists in 'compare' have no dates and serve every window. If they were made with "
            f"events from {first_cutoff} on, leakage distorts their metrics: upward if they may "
            "repeat a user's items, and otherwise downward."
        )
    return notes
