"""Backtests: metrics against hand-computed values, leakage, the command and the report."""

import json
import re
import shutil
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import CuveeError
from cuvee.backtesting import backtest
from cuvee.backtesting.windows import WindowReader
from cuvee.metrics.confidence import estimate_mean
from cuvee.models import EASE, Popularity
from cuvee.ranking import Lists
from tests import shop

POPULARITY_ONLY = cuvee.Recipe([Popularity()], lists=Lists(folds=0))
SMALL_LOG = pl.DataFrame(
    [
        *((user, "classic", "2024-01-01", 1, 1.0) for user in ("ann", "bob", "cat")),
        *((user, "hit", "2024-03-05", 1, 2.0) for user in ("bob", "cat")),
        ("ann", "niche", "2024-01-02", 1, 9.0),
        ("ann", "hit", "2024-03-10", 5, 2.0),
        ("ann", "hit", "2024-03-11", -2, 2.0),
        ("ann", "classic", "2024-03-11", 1, 1.0),
        ("dan", "classic", "2024-03-12", 1, 1.5),
        ("dan", "launch", "2024-03-12", 1, 7.0),
    ],
    ["user", "item", "date", "quantity", "unit_price"],
    orient="row",
)
SECOND_RANK_GAIN = 1 / np.log2(3)


def backtest_small_log(log=SMALL_LOG, **options):
    return backtest(log, POPULARITY_ONLY, **{"windows": 1, "days": 3, "k": 2} | options)


def get_row(table, **keys):
    return table.filter(**keys).row(0, named=True)


def make_shop_log():
    log = shop.make_purchases().with_columns(
        pl.from_epoch("timestamp"), price=pl.col("item") % 7 + 1.0
    )
    return log.with_columns(user=pl.format("secret-{}", "user"))


@pytest.fixture(scope="module")
def result():
    rules = {"never": [0], "pins": [{"item": 5, "position": 1}]}
    return backtest(make_shop_log(), "fast", windows=2, days=10, rules=rules)


def test_metrics_equal_hand_computed_values():
    # trending gives ann [hit] and dan [hit, classic]. They buy {hit} and {classic, launch}.
    result = backtest_small_log()
    assert result.cutoffs == (date(2024, 3, 10),)
    dan_ndcg = SECOND_RANK_GAIN / (1 + SECOND_RANK_GAIN)
    expected = {
        "users": 2,
        "ndcg": (1 + dan_ndcg) / 2,
        "ndcg_gain": (1 / (1 + SECOND_RANK_GAIN) - dan_ndcg) / 2,
        "recall": 0.75,
        "hit_rate": 1,
        "revenue": (5 - 2) * 2.0 + 1.5,
        "coverage": 2 / 3,
        "novelty": 2 * np.log2(4 / 3) / 3,
        "diversity": 1 - 2 / np.sqrt(6),
    }
    trending = get_row(result.results, name="trending")
    assert {key: trending[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    segments = result.segments.filter(name="trending").select("segment", "ndcg", "exposure").rows()
    assert segments == [
        ("returning customers", 1, None),
        ("new customers", pytest.approx(dan_ndcg), None),
        ("head items", pytest.approx(SECOND_RANK_GAIN), pytest.approx(1 / 3)),
        ("new items", 0.5, pytest.approx(2 / 3)),
    ]


def test_buy_again_lists_a_users_own_items_only_with_repeats():
    assert "buy-again" not in backtest_small_log().results["name"]
    result = backtest_small_log(repeats=True)
    assert result.results_with_repeats is None
    assert result.lists.filter(name="buy-again", user="ann")["item"].to_list() == [
        "niche",
        "classic",
    ]
    assert result.results.equals(backtest_small_log().results_with_repeats)


def test_external_lists_get_the_same_filters_and_only_dates_before_the_cutoff():
    rows = [("dan", "launch", 2, "2024-03-10"), ("dan", "niche", 1, "2024-03-10")]
    rows += [("dan", "hit", 1, "2024-03-01"), ("dan", "classic", 1, "2024-03-11")]
    lists = pl.DataFrame(rows, ["user", "item", "rank", "date"], orient="row")
    result = backtest_small_log(compare=lists, rules={"never": ["niche"]})
    assert result.lists.filter(name="compare").select("user", "item").rows() == [
        ("ann", "hit"),
        ("dan", "launch"),
        ("dan", "hit"),
    ]
    assert get_row(result.results, name="compare")["revenue"] == 6 + 7


def test_price_col_may_name_a_column_of_the_item_table():
    items = {"item": ["hit", "classic"], "margin": [10, 100]}
    result = backtest_small_log(items=items, price_col="margin")
    assert get_row(result.results, name="popularity")["revenue"] == 3 * 10 + 100


def test_prices_may_come_from_the_item_table():
    log, items = SMALL_LOG.drop("unit_price"), {"item": ["hit", "classic"], "price": [10, 100]}
    assert "revenue" not in backtest_small_log(log).results.columns
    assert get_row(backtest_small_log(log, items=items).results, name="trending")["revenue"] == 130


def test_a_window_knows_only_earlier_item_attributes():
    def read_titles(items):
        reader = WindowReader(SMALL_LOG, pl.DataFrame(items), None, None, {})
        return set(reader.read_window(date(2024, 3, 10), 3).training.item_attributes.titles)

    items = {"item": ["hit", "launch", "hit", "early"], "title": ["Old", "Launch", "Old", "Early"]}
    assert read_titles(items) == {"Old", None}
    items["title"][2] = "Renamed"
    dates = ["2024-03-01", "2024-03-10", "2024-03-11", "2024-03-09"]
    assert read_titles(items | {"valid_from": dates}) == {"Old", "Early", None}


@pytest.mark.parametrize("seed", [0, 2])
def test_events_after_the_cutoff_do_not_change_the_lists(seed):
    log, cutoff = make_shop_log(), datetime(2021, 3, 1)
    past, future = (
        log.filter((pl.col("timestamp") < cutoff) == is_past) for is_past in (True, False)
    )
    changed = future.with_columns(item=future["item"].shuffle(seed) + 40 * seed)
    returns = past.sample(500, seed=seed).with_columns(
        quantity=-pl.col("quantity"), timestamp=cutoff + timedelta(seed)
    )
    items = pl.DataFrame({"item": range(200)}).with_columns(
        title=pl.format("aisle {}", pl.col("item") // 20)
    )
    recipe = cuvee.Recipe([EASE(), Popularity(half_life=7)], lists=Lists(trees=0))
    options = {"windows": 1, "end": cutoff + timedelta(14), "repeats": True, "items": items}
    first, second = (
        backtest(pl.concat(parts), recipe, **options).lists
        for parts in ([past, future], [changed, past, returns])
    )
    users = set(first["user"]) & set(second["user"])
    assert len(users) > 100
    assert first.filter(pl.col("user").is_in(users)).equals(
        second.filter(pl.col("user").is_in(users))
    )


def test_confidence_intervals_cover_the_mean_of_correlated_samples():
    random, cluster = np.random.default_rng(0), np.arange(50).repeat(4)
    samples = random.normal(size=(1000, 50))[:, cluster] + random.normal(0, 0.2, (1000, 200))
    estimates = np.array([estimate_mean(values, cluster) for values in samples])
    assert np.mean(np.abs(estimates[:, 0]) < estimates[:, 1]) == pytest.approx(0.95, abs=0.02)
    assert estimate_mean(np.ones(3), np.zeros(3, int)) == (1, None)


def test_blend_beats_the_baselines_under_the_same_rules(result):
    assert result.results["name"].to_list() == ["blend", "trending", "popularity"]
    assert (result.results["ndcg_gain_lower"][1:] > 0).all()
    assert "0" not in result.lists["item"]
    assert set(result.lists.filter(item="5")["rank"]) == {1}
    assert result.windows["cutoff"].unique().sort().diff()[1] == timedelta(10)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (SMALL_LOG.drop("date"), {}, "needs dates"),
        (SMALL_LOG, {"windows": 30}, "leave no training data: the log starts on 2024-01-01"),
        (SMALL_LOG, {"days": 0}, "days must be"),
        (SMALL_LOG, {"end": "March"}, "end must be a date"),
        (SMALL_LOG, {"end": "2024-02-15"}, "no user has a relevant item"),
        (SMALL_LOG, {"end": "2025-01-01"}, "the log ends on 2024-03-12"),
        (SMALL_LOG, {"price_col": "cost"}, "no column 'cost'"),
        (SMALL_LOG, {"rules": {"pins": [{"item": "x", "position": 1}]}}, "does not know the item"),
        (SMALL_LOG, {"compare": {"user": ["ann"], "item": ["x"]}}, "none of the items in compare"),
    ],
)
def test_invalid_arguments_raise(log, options, message):
    with pytest.raises(CuveeError, match=message):
        backtest_small_log(log, **options)


def test_command_prints_json_and_tables_and_writes_a_report(cuvee_command, tmp_path):
    SMALL_LOG.write_csv(log_path := tmp_path / "log.csv")
    arguments = "backtest", log_path, "--days", 1, "--recipe", "fast", "--windows"
    results = json.loads(cuvee_command(*arguments, 3, "--json")[1])["results"]
    assert [row["name"] for row in results] == ["blend", "trending", "popularity"]
    assert all(row["ndcg_lower"] <= row["ndcg"] <= row["ndcg_upper"] for row in results)
    # The last day has a single user, and so no confidence interval.
    status, output, _ = cuvee_command(*arguments, 1, "--report", tmp_path / "page.html")
    assert status == 0 and "not a measured uplift" in output
    assert not re.search(r"\b(nan|None)\b", (tmp_path / "page.html").read_text("utf-8"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_report_renders_in_a_browser(result, tmp_path):
    from playwright.sync_api import sync_playwright

    result.report(path := tmp_path / "page.html")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        for width in 1280, 390:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            zero, dot = (page.locator(f"#gains .{name}").first for name in ("reference", "dot"))
            assert zero.bounding_box()["x"] < dot.bounding_box()["x"]
        text = page.inner_text("body")
        assert requests == [path.as_uri()]
        assert "An offline gain is not a measured uplift" in text and "secret" not in text
        assert all(f"{ndcg:.4f}" in text for ndcg in result.results["ndcg"])
        browser.close()


def test_ratings_count_as_hits_only_if_liked():
    log = SMALL_LOG.select(
        "user", "item", "date", rating=pl.Series([5, 4, 4, 4, 5, 1, 4, 2, 4, 5, 1])
    )
    result = backtest_small_log(log, k=3)
    # ann's later rating of "hit" is 2, and dan likes only "classic", which is second in trending.
    assert get_row(result.results, name="trending")["ndcg"] == pytest.approx(SECOND_RANK_GAIN)
    assert result.results_with_repeats is None
