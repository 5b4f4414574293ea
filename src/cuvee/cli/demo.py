"""`cuvee demo`"""

import time
from pathlib import Path

lazy import polars as pl

from cuvee.cli.display import print_lines, show_notes, show_progress, show_table
from cuvee.cli.fit import show_summary
from cuvee.cli.options import Seed, Threads
from cuvee.errors import CuveeError
from cuvee.tables import check_output
lazy from cuvee import Recommender, fit, read
lazy from cuvee.data.profile import describe_ratings
lazy from cuvee.sample import load_movielens

_SHOWN_ITEM_COUNT = 5
_SESSION = "Toy Story", "Alien"
_RELATED_SOURCE = "The Matrix"
_NEW_FILM = {
    "item": 1_000_000,
    "title": "Star Wars: Episode VIII - The Last Jedi",
    "year": 2017,
    "genres": "Action|Adventure|Sci-Fi",
}
"""It is later than the sample, and so has no ratings."""

type _Section = tuple[str, pl.DataFrame]


def demo(
    *,
    user: int = 4,
    recipe: str = "fast",
    out: Path | None = None,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """Fit 100,004 MovieLens ratings, offline, and show each kind of recommendation.

    Args:
        user: The user whose top-rated films and recommendations are shown, from 1 to 671.
        recipe: fast, default, best, kdd2010, or a TOML file.
        out: Also save the model, for the other commands.
    """
    if out:
        check_output(out, [recipe])
    with show_progress(threads):
        table, films = load_movielens()
        if user not in table["user"]:
            raise CuveeError(f"--user must be from 1 to {table['user'].n_unique()}; got {user}")
        # The year tells remakes apart.
        films = pl.concat([films, pl.DataFrame([_NEW_FILM])]).with_columns(
            title=pl.coalesce(pl.format("{} ({})", "title", "year"), "title")
        )
        ratings = read(table, items=films)
        show_notes([f"MovieLens, by GroupLens: {describe_ratings(ratings)[0]}"])
        model = fit(ratings, recipe, seed=seed)
        sections = [
            *_describe_user(model, user, table.filter(user=user).join(films, "item")),
            *_describe_session(model),
            *_describe_related_items(model),
        ]
        if out:
            model.save(out)
    show_summary(model)
    for title, section in sections:
        show_table(section.to_dicts(), title)
    print_lines(
        "",
        "With your own file of ratings, purchases or clicks:",
        "  cuvee fit ratings.csv --items products.csv --out my.cuvee",
        "  cuvee recommend my.cuvee --user ID",
        "  cuvee serve my.cuvee --event-store events.db",
    )


def _describe_user(model: Recommender, user: int, history: pl.DataFrame) -> list[_Section]:
    top_rated = history.sort("rating", "timestamp", "item", descending=True).head(_SHOWN_ITEM_COUNT)
    top_k = model.recommend([user], k=_SHOWN_ITEM_COUNT)
    shown = top_k.select("rank", "title")
    if model.predictor:
        predictions = model.predict(top_k.select("user", "item"))
        shown = shown.with_columns(pl.Series("predicted rating", [f"{x:.1f}" for x in predictions]))
    return [
        (f"User {user} liked", top_rated.select("title", "rating")),
        (f"For user {user}: top-K recommendations", shown),
    ]


def _describe_session(model: Recommender) -> list[_Section]:
    """Fold a new user in after each event, as the server does."""
    columns = {}
    for count, title in enumerate(_SESSION, 1):
        start_time = time.perf_counter()
        top_k = model.recommend(history=_SESSION[:count], k=_SHOWN_ITEM_COUNT)
        milliseconds = 1000 * (time.perf_counter() - start_time)
        columns[f"{'after' if count == 1 else 'and then'} {title}"] = top_k["title"]
    heading = f"Next item for a new user, live: {milliseconds:.0f} ms after the last event"
    return [(heading, pl.DataFrame(columns))]


def _describe_related_items(model: Recommender) -> list[_Section]:
    sources = {
        f"Related to {_RELATED_SOURCE}": _RELATED_SOURCE,
        "Related to a new item without ratings: The Last Jedi": _NEW_FILM["item"],
    }
    return [
        (heading, model.similar(item, _SHOWN_ITEM_COUNT).select("rank", "title"))
        for heading, item in sources.items()
    ]
