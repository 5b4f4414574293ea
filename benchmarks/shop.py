"""Related items, business rules and the backtest: quality on a shop's log, and speed."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from scipy.sparse import csr_array

import cuvee
from benchmarks.harness import Row, Split, run_command, time_call
from cuvee.compute.selection import select_top_k
from cuvee.models import Popularity

_K = 10
_STALE_AFTER = timedelta(weeks=10)
_RULES = {
    "never, price filter": {"never": ["POST"], "filters": [{"attribute": "price", "min": 1}]},
    "cap": {"caps": [{"attribute": "category", "max_items": 2}]},
    "boost, pin": {
        "boosts": [{"where": {"attribute": "price", "min": 5}, "factor": 2}],
        "pins": [{"item": "22423", "position": 1}],
    },
    "diversity": {"diversity": {"weight": 0.2}},
    "new items": {"new_items": {"share": 0.1}},
}


def run(
    splits: list[Split],
    log: str = "online_retail.csv.gz",
    parts: str = "pairs rules large backtest",
    cutoff: str = "2011-09-15",
    recipe: str = "default",
    items: int = 100_000,
) -> Iterator[Row]:
    """`log` is the Online Retail table (Chen and others 2012) with its original column names."""
    if "pairs" in parts:
        yield from _measure_pairs(_read_log(log), datetime.fromisoformat(cutoff))
    if "rules" in parts:
        yield from _measure_rules(_read_log(log), recipe)
    if "large" in parts:
        yield _measure_large_catalogue(items)
    if "backtest" in parts:
        _, seconds, gib = run_command("backtest", log, "--recipe", recipe, "--json")
        yield {"Command": "backtest, 4 windows", "Seconds": f"{seconds:.1f}", "GiB": f"{gib:.2f}"}


def _read_log(path: str) -> pl.DataFrame:
    rows = pl.read_csv(path, schema_overrides={"InvoiceNo": pl.String, "StockCode": pl.String})
    return rows.with_columns(pl.col("InvoiceDate").str.to_datetime())


def _build_item_table(rows: pl.DataFrame) -> pl.DataFrame:
    """The log has no categories, so the last word of a title stands in."""
    title = pl.col("Description").drop_nulls().mode().sort().first()
    items = rows.group_by("StockCode").agg(title=title, price=pl.median("UnitPrice"))
    return items.with_columns(category=pl.col("title").str.extract(r"(\w+)\W*$"))


def _measure_pairs(rows: pl.DataFrame, cutoff: datetime) -> Iterator[Row]:
    """The share of the next 30 days' pairs, in invoices of 2 to 50 items, that each table holds."""
    time = pl.col("InvoiceDate")
    training = rows.filter(time < cutoff)
    model = Popularity().fit(cuvee.read(training, items=training))
    ids = model.ratings.items
    sales = rows.filter(pl.col("Quantity") > 0).unique(["InvoiceNo", "StockCode"])
    sales = sales.with_columns(item=ids.encode(sales["StockCode"]), size=pl.len().over("InvoiceNo"))

    def count_pairs(period: pl.DataFrame) -> np.ndarray:
        period = period.filter(pl.col("item") >= 0)
        coordinates = period["InvoiceNo"].rank("dense").to_numpy(), period["item"].to_numpy()
        baskets = csr_array(
            (np.ones(len(period), np.float32), coordinates), (len(period) + 1, len(ids))
        )
        return (baskets.T @ baskets).toarray()

    is_next_month = time.is_between(cutoff, cutoff + timedelta(30), closed="left")
    test = sales.filter(is_next_month & pl.col("size").is_between(2, 50))
    test_pairs, pair_count = count_pairs(test), (test["size"] - 1).sum()
    counts = count_pairs(sales.filter(time < cutoff))
    is_sold, norms = counts.diagonal() > 0, np.sqrt(np.maximum(counts.diagonal(), 1))
    np.fill_diagonal(counts, 0)
    cosine_lists = select_top_k(np.where(counts > 0, counts / norms, -np.inf), _K).items
    source, column = np.nonzero(cosine_lists >= 0)
    tables = {"cosine of invoices": (source, cosine_lists[source, column])}
    for by in "blend", "baskets", "users", "content":
        table = model.similar(k=_K, by=by)
        tables[f"by={by}"] = ids.encode(table["source_item"]), ids.encode(table["item"])

    recent_items = sales.filter(time.is_between(cutoff - _STALE_AFTER, cutoff, closed="left"))[
        "item"
    ]
    for name, (source, target) in tables.items():
        hits = test_pairs[source, target].sum()
        yield {
            "Table": name,
            "Pairs held": f"{hits / pair_count:.2%}",
            "Times cosine": f"{hits / test_pairs[tables['cosine of invoices']].sum():.3f}",
            "Sold items with a table": f"{np.isin(np.flatnonzero(is_sold), source).mean():.2%}",
            "Neighbours unsold for ten weeks": f"{1 - np.isin(target, recent_items).mean():.1%}",
        }


def _measure_rules(rows: pl.DataFrame, recipe: str) -> Iterator[Row]:
    """Times with compiled rules, which a model caches from its first call with them."""
    model = cuvee.fit(rows, recipe, items=_build_item_table(rows))
    users = model.ratings.users.external_ids[:200].to_list()
    all_rules = {key: value for rules in _RULES.values() for key, value in rules.items()}
    baseline = None
    for name, rules in {"none": None, **_RULES, "all of these": all_rules}.items():
        rules = model.rule_compiler.compile_rules(rules)
        seconds = np.array(
            [
                time_call(lambda rules=rules: model.recommend(rules=rules), 4)[1],
                time_call(
                    lambda rules=rules: [model.recommend(user, rules=rules) for user in users], 4
                )[1],
            ]
        )
        baseline = seconds if baseline is None else baseline
        increase = seconds / baseline - 1
        yield {
            "Rules": name,
            "All users, s": f"{seconds[0]:.2f} ({increase[0]:+.0%})",
            "One user, ms": f"{1000 * seconds[1] / len(users):.2f} ({increase[1]:+.0%})",
        }


def _measure_large_catalogue(item_count: int) -> Row:
    """Synthetic orders, 50 events for each item, with Zipf-distributed sales and title words."""
    random, event_count = np.random.default_rng(0), 50 * item_count

    def sample_zipf(size: int | tuple[int, int], limit: int) -> np.ndarray:
        return (20 * (1 + limit / 20) ** random.random(size) - 20).astype(int)

    order_count = event_count // 8
    order = np.sort(random.integers(order_count, size=event_count))
    nearby = random.integers(item_count, size=order_count)[order] + random.integers(
        50, size=event_count
    )
    is_nearby = random.random(event_count) < 0.5
    events = {
        "user": random.integers(order_count // 5, size=order_count)[order],
        "item": np.where(is_nearby, nearby % item_count, sample_zipf(event_count, item_count)),
        "order_id": order,
        "timestamp": 1_700_000_000 + order * (365 * 86_400 / order_count),
    }
    titles = [" ".join(f"w{word}" for word in row) for row in sample_zipf((item_count, 6), 20_000)]
    item = np.arange(item_count)
    items = pl.DataFrame({"item": item, "title": titles, "category_id": item // 500})
    model = Popularity().fit(cuvee.read(pl.DataFrame(events), items=items))
    model.similar(0, by="users")  # Compiles the kernel.
    with TemporaryDirectory() as directory:
        model.save(path := Path(directory) / "model.cuvee")
        _, seconds, gib = run_command("similar", path, "--out", path.with_suffix(".parquet"))
    name = f"similar, {item_count:,} items, {event_count:,} synthetic events"
    return {"Command": name, "Seconds": f"{seconds:.1f}", "GiB": f"{gib:.2f}"}
