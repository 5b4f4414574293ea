"""`cuvee backtest`"""

from pathlib import Path
from typing import Any

lazy import polars as pl

from cuvee.cli.display import print_lines, show_json, show_notes, show_progress, show_table
from cuvee.cli.list_output import Rules
from cuvee.cli.options import (
    Holdout,
    Items,
    Json,
    K,
    Reading,
    Repeats,
    Seed,
    Threads,
    Users,
    get_read_keywords,
)
from cuvee.cli.sources import TableSource
lazy from cuvee import backtesting
lazy from cuvee.tables import check_output
lazy from cuvee.tables.messages import format_count


def backtest(
    data: TableSource,
    /,
    *,
    windows: int = 4,
    days: int = 14,
    end: str | None = None,
    k: K = 10,
    compare: TableSource | None = None,
    only: TableSource | None = None,
    exclude: TableSource | None = None,
    rules: Rules = None,
    repeats: Repeats = False,
    price_col: str | None = None,
    recipe: str = "default",
    holdout: Holdout = None,
    items: Items = None,
    users: Users = None,
    report: Path | None = None,
    seed: Seed = 0,
    threads: Threads = None,
    json: Json = False,
    read_options: Reading = None,
) -> None:
    """Replay the last weeks of a log, and compare the recommendations with baselines.

    Args:
        data: A table of events or ratings, with times.
        windows: The number of consecutive windows, each of which costs one fit.
        days: The length of a window.
        end: The day after the last window, such as 2024-12-01. By default, the end of the log.
        k: The length of each list.
        compare: A table of lists made elsewhere: user, item, and optionally rank or score and a
            date.
        only: A table of the only items allowed.
        exclude: A table of items never to list.
        price_col: The column of unit prices in DATA or --items, or `none`.
        recipe: fast, default, best, or a TOML file.
        report: Also write one self-contained HTML page.
    """
    if report:
        check_output(report, [data, compare, only, exclude, rules, recipe, items, users], [".html"])
    with show_progress(threads):
        result = backtesting.backtest(
            data,
            recipe,
            windows=windows,
            days=days,
            end=end,
            k=k,
            compare=compare,
            only=only,
            exclude=exclude,
            rules=rules,
            repeats=repeats,
            items=items,
            users=users,
            price_col=price_col,
            holdout=holdout,
            seed=seed,
            **get_read_keywords(read_options),
        )
        show_notes(result.notes)
        if report:
            result.report(report)
    if json:
        show_json(result.to_dict())
        return
    count = format_count(len(result.cutoffs), "window")
    period = f"{count} of {format_count(days, 'day')} from {result.cutoffs[0]}"
    show_table(_format_rows(result.results), f"Top {k}, {period}")
    if result.results_with_repeats is not None:
        show_table(_format_rows(result.results_with_repeats), f"Top {k}, with repeats")
    segments = result.segments.pivot("name", index=["segment", "users"], values="ndcg")
    show_table(segments.to_dicts(), "NDCG by segment")
    print_lines(
        "",
        f"Over {result.results['users'][0]:,} users. The blend's gain is in NDCG, with its paired "
        "95% confidence interval.",
        "An offline gain is not a measured uplift: only an A/B test shows what lists change.",
    )


def _format_rows(results: pl.DataFrame) -> list[dict[str, Any]]:
    rows = []
    for index, result in enumerate(results.to_dicts()):
        gain = f"{result['ndcg_gain']:+.4f}"
        if result["ndcg_gain_upper"] is not None:
            gain += f" ± {result['ndcg_gain_upper'] - result['ndcg_gain']:.4f}"
        row = {
            "lists": result["name"],
            "ndcg": result["ndcg"],
            "blend's gain": gain if index else "",
        }
        row |= {key: result[key] for key in ("recall", "hit_rate", "coverage", "diversity")}
        row["novelty"] = None if result["novelty"] is None else f"{result['novelty']:.1f}"
        rows.append(row | ({"revenue": round(result["revenue"])} if "revenue" in result else {}))
    return rows
