import re
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.data.metadata import DatasetMetadata, MarginalCounts
from cuvee.metrics.rating import rmse
from cuvee.models import SVD, GlobalEffects, ItemKNN, Popularity, Stopping
from cuvee.prediction.results import BLEND, GLOBAL_MEAN, ModelResult, RatingEvaluation
from cuvee.report import accuracy, render_report
from cuvee.report.samples import build_samples
from tests.shop import make_purchases
from tests.synthetic import make_ratings

TITLE = '<img src="x.png" onerror="document.title=1"> $\\frac{ & {{ 7 * 7 }} ' + "w" * 90
MODEL_NAME = "</style><script>document.title=1</script> $^$ " + "m" * 70


def make_rating_table(scale=1, **shape):
    data = make_ratings(**shape)
    table = pl.DataFrame({"user": data.user, "item": data.item, "timestamp": data.time + 1.6e9})
    return table.with_columns(user=pl.format("secret-{}", "user"), rating=data.value * scale)


@pytest.fixture(scope="module")
def model():
    items = pl.DataFrame({"item": range(80), "title": [f"{TITLE} {n}" for n in range(80)]})
    members = {MODEL_NAME: SVD(factors=4, stop=Stopping()), "KNN": ItemKNN(), "GE": GlobalEffects()}
    return cuvee.fit(make_rating_table(), cuvee.Recipe(members), items=items)


@pytest.fixture(scope="module")
def html(model):
    return render_report(model)


def find_headings(html):
    return re.findall("<h2>(.*?)</h2>", html)


def make_evaluation(**errors):
    """Return base models with the given errors, and their mean as the blend."""
    row_count = len(next(iter(errors.values())))
    targets = np.random.default_rng(9).normal(3, 3, row_count).astype(np.float32)
    members = [
        ModelResult(name, targets + np.float32(error), 1.0, 0.5) for name, error in errors.items()
    ]
    blend = ModelResult(BLEND, np.mean([result.predictions for result in members], axis=0))
    rating_counts = np.arange(row_count, dtype=np.int32)
    return RatingEvaluation(
        targets,
        rating_counts,
        rating_counts,
        (ModelResult(GLOBAL_MEAN, 0 * targets), *members, blend),
        (),
    )


def test_report_has_every_section_and_the_metrics_of_the_fit(model, html):
    assert find_headings(html) == [
        "Top-10 recommendations",
        "Sample recommendations",
        "Predicted ratings",
        "What each base model adds",
        "How the base models' errors correlate",
        "Where the errors are",
        "Learning curves",
        "The data",
        "The recipe",
    ]
    metrics = [*model.table()["rmse"], *model.list_summary.table()["ndcg"]]
    assert all(f"{metric:.4f}" in html for metric in metrics)


def test_no_user_is_named_and_text_is_escaped(model, html):
    for page in html, model._repr_html_():
        assert "secret" not in page
        assert "<script" not in page and "<img" not in page
        assert "&lt;script&gt;" in page


def test_a_saved_model_gives_the_same_page(model, html, cuvee_command, tmp_path):
    model.save(model_path := tmp_path / "model.cuvee")
    assert cuvee_command("report", model_path, "--out", tmp_path / "page.html")[0] == 0
    assert (tmp_path / "page.html").read_text("utf-8") == html


def test_the_callers_plot_settings_neither_matter_nor_change(model, html):
    import matplotlib

    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "timezone": "Asia/Tokyo"}):
        assert render_report(model) == html
        assert matplotlib.rcParams["font.size"] == 30


def test_margins_are_relative_to_the_best_base_model():
    noise = np.random.default_rng(0).normal(size=(2, 4000))
    summary = make_evaluation(weak=noise[0], strong=0.8 * noise[1])
    blend, strong, weak = accuracy.rank_by_rmse(summary)
    assert [estimate.name for estimate in (blend, strong, weak)] == [BLEND, "strong", "weak"]
    assert (weak.value, strong.value) == pytest.approx((1, 0.8), abs=0.03)
    assert strong.value - blend.value > blend.margin > strong.margin == 0


def test_duplicate_models_correlate_and_add_nothing():
    shared, unshared = np.random.default_rng(0).normal(size=(2, 4000))
    summary = make_evaluation(original=shared, duplicate=shared, independent=1.1 * unshared)
    increases = {estimate.name: estimate.value for estimate in accuracy.compute_ablations(summary)}
    assert increases["independent"] > 0.2 and abs(increases["original"]) < 0.002
    expected = np.corrcoef([shared, shared, unshared])
    np.testing.assert_allclose(accuracy.compute_error_correlations(summary), expected, atol=1e-5)


def test_only_the_best_of_many_base_models_are_detailed():
    noise = np.random.default_rng(0).normal(size=500)
    summary = make_evaluation(**{f"m{n}": (40 - n) * noise for n in range(30)})
    best = accuracy.select_best_models(summary)
    assert len(best) == accuracy.MAX_DETAILED_MODELS
    assert rmse(best[0].predictions, summary.targets) == accuracy.rank_by_rmse(summary)[0].value


@pytest.mark.parametrize(
    ("rating_counts", "labels"),
    [(range(101), ["0–19", "20–39", "40–59", "60–79", "80+"]), ([0] * 5 + [1] * 5, ["0", "1+"])],
)
def test_each_row_is_in_one_rating_count_bin(rating_counts, labels):
    groups = accuracy.bin_rating_counts(np.array(rating_counts))
    assert list(groups) == labels
    assert (sum(groups.values()) == 1).all()


def test_samples_are_real_recommendations_and_hide_rare_favourites():
    rows = [(user, f"common {(user + n) % 6}", 4) for user in range(40) for n in range(3)]
    rows += [(user, f"rare {user}", 5) for user in range(40)]
    rows += [(user, "poor", 1) for user in range(40)]
    fitted = SVD(factors=2).fit(pl.DataFrame(rows, ["user", "item", "rating"], orient="row"))
    lists = fitted.recommend(k=8).group_by("user").agg("item")["item"].to_list()
    samples = build_samples(fitted)
    assert len(samples) == 3
    for sample in samples:
        assert sample.recommendations in lists
        assert [name.split()[0] for name in sample.favourites] == ["common"] * 3


def test_events_get_the_sections_that_apply():
    html = render_report(cuvee.fit(make_purchases(), "fast"))
    assert find_headings(html) == [
        "Top-10 recommendations",
        "Sample recommendations",
        "The data",
        "The recipe",
    ]
    assert "may repeat" in html and "RMSE" not in html


def test_headline_shows_the_ranker_that_is_served(model):
    names, (popularity, *others) = model.ranker.scorer.names, model.list_summary.entries
    listed, unlisted, *_ = (result for result in others if result.name in names)
    entries = popularity, *(result for result in others if result is not unlisted)
    summary = replace(model.list_summary, entries=entries)
    for model_name, expected in (unlisted.name, popularity), (listed.name, listed):
        ranker = replace(model.ranker, unseen_reranker=names.index(model_name))
        html = render_report(replace(model, ranker=ranker, list_summary=summary, summary=None))
        assert f"<b>{expected.metrics.ndcg:.4f}</b> the strongest baseline" in html


@pytest.mark.parametrize(("trending_ndcg", "expected"), [(0.9, "trending"), (0.0, "popularity")])
def test_report_leads_with_the_strongest_baseline(model, trending_ndcg, expected):
    popularity, *others = (r for r in model.list_summary.entries if r.name != "trending")
    metrics = replace(popularity.metrics, ndcg=trending_ndcg)
    entries = popularity, replace(popularity, name="trending", metrics=metrics), *others
    evaluation = replace(model.list_summary, entries=entries)
    html = render_report(replace(model, list_summary=evaluation, summary=None))
    assert f"{expected}, has {max(trending_ndcg, popularity.metrics.ndcg):.4f}" in html
    assert re.search(r'<tr class="baseline">\s*<th>(\w+)', html)[1] == expected


@pytest.mark.parametrize("single_model", [SVD(), Popularity()])
def test_a_model_fitted_alone_gets_a_page(single_model):
    fitted = single_model.fit(make_rating_table(users=30, stars=False))
    assert find_headings(render_report(fitted)) == [
        "Accuracy",
        "Sample recommendations",
        "The data",
        "The recipe",
    ]
    assert type(single_model).__name__ in fitted._repr_html_()


def test_a_model_without_histories_gets_a_page(model):
    data = model.ratings
    counts = MarginalCounts(data.rows.counts, data.rows.column_counts)
    metadata = DatasetMetadata(data.users, data.items, counts, "ratings")
    assert "Sample recommendations" not in find_headings(
        render_report(replace(model, ratings=metadata))
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("rows", "scale"), [(1, 1), (60, 1), (2000, 0), (2000, 1e6)])
def test_degenerate_data_gives_finite_numbers(rows, scale):
    recipe = cuvee.Recipe([SVD(factors=2), GlobalEffects()])
    html = render_report(cuvee.fit(make_rating_table(scale).head(rows), recipe))
    assert "The data" in find_headings(html)
    assert not re.search(r"\b(nan|inf)\b", html)


def test_fit_writes_the_report_and_checks_its_path_first(cuvee_command, tmp_path):
    make_rating_table(users=60).write_csv(data := tmp_path / "ratings.csv")
    model_path, page = tmp_path / "model.cuvee", tmp_path / "page.html"
    for out, invalid_path in (
        (model_path, tmp_path / "no" / "page.html"),
        (model_path, data),
        (page, page),
    ):
        status, _, errors = cuvee_command("fit", data, "--out", out, "--report", invalid_path)
        assert status == 2 and "cannot write" in errors
        assert not out.exists()
    assert (
        cuvee_command("fit", data, "--out", model_path, "--recipe", "fast", "--report", page)[0]
        == 0
    )
    assert "Predicted ratings" in find_headings(page.read_text("utf-8"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_report_renders_in_a_browser(model, tmp_path):
    from playwright.sync_api import sync_playwright

    model.report(path := tmp_path / "page.html")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, console_messages = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(path.as_uri())
        page.click("summary")
        for width in 1280, 390:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            # The rows go from best to worst, so their dots go from left to right.
            dots = [dot.bounding_box()["x"] for dot in page.locator("#rmse .dot").all()]
            assert dots == sorted(dots) and dots[-1] - dots[0] > width / 5
        assert (requests, console_messages) == ([path.as_uri()], [])
        assert page.title() == "Cuvee report"
        assert page.locator("script, img").count() == 0
        assert MODEL_NAME in page.locator("#rmse tbody th").all_inner_texts()
        assert page.locator("article li").first.inner_text().startswith(TITLE)
        browser.close()
