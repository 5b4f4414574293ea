"""Every call, command and route on unusual data shapes, each against a peer or a lower bound.

A cell holds the seconds of the call, of its baseline and of the whole command. The peer is
implicit's ALS; only the part "single" also needs LIBMF.
"""

import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl
from fastapi.testclient import TestClient

import cuvee
from benchmarks import peers
from benchmarks.harness import Row, Split, run_command
from benchmarks.peer_worker import measure_seconds
from benchmarks.reading import read_with_polars
from benchmarks.shapes import SHAPES, make_item_table, make_shape_split
from cuvee.models import SVD, ImplicitALS
from cuvee.serve import Watcher, create_app

_BATCH_USER_COUNT = 1000
_REPEATED_FIT_COUNT = 2
"""The trials of `tune`, the windows of `backtest` and the folds of `cross_validate`."""
_FACTORS = 32
_RULES = {
    "filters": [{"attribute": "price", "min": 5}],
    "caps": [{"attribute": "category", "max_items": 2}],
    "diversity": {"weight": 0.2},
}


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    name: str
    call: Callable[[], object]
    baseline_seconds: float | None = None
    command: tuple[object, ...] = ()


def run(
    splits: list[Split],
    rows: int = 100_000,
    recipe: str = "fast",
    shapes: str = " ".join(SHAPES),
    parts: str = "single lists related pairs update routes repeated",
    commands: bool = True,
) -> Iterator[Row]:
    """Reading, fitting, saving and loading are always timed, and then each of `parts`."""
    _measure_split(make_shape_split("text", 1000), recipe, parts, False)  # Loads the kernels.
    splits = splits or [make_shape_split(shape, int(rows)) for shape in shapes.split()]
    columns = {split.name: _measure_split(split, recipe, parts, commands) for split in splits}
    for name in dict.fromkeys(name for cells in columns.values() for name in cells):
        yield {"Call": name, **{split: cells.get(name, "") for split, cells in columns.items()}}


def _measure_split(split: Split, recipe: str, parts: str, commands: bool) -> dict[str, str]:
    cells = {}
    with tempfile.TemporaryDirectory() as directory:
        for case in _CaseBuilder(split, recipe, Path(directory)).iter_cases(parts.split()):
            try:
                seconds = [
                    measure_seconds(case.call),
                    case.baseline_seconds,
                    run_command(*case.command)[1] if case.command and commands else None,
                ]
                cells[case.name] = " / ".join(map(_format_seconds, seconds))
            except cuvee.CuveeError as error:  # Too few rows for intervals, for example.
                cells[case.name] = "refused"
                print(error, file=sys.stderr)
            print(split.name, case.name, cells[case.name], file=sys.stderr, flush=True)
    return cells


def _format_seconds(seconds: float | None) -> str:
    return "–" if seconds is None else np.format_float_positional(float(f"{seconds:.2g}"), trim="-")


class _CaseBuilder:
    """Yields one split's cases. Each must run before the next is built, which uses its output."""

    def __init__(self, split: Split, recipe: str, directory: Path) -> None:
        self.loaded, self.recipe, self.directory = peers.LoadedSplit(split), recipe, directory
        self.data, self.test = self.loaded.train, self.loaded.test
        self.has_ratings = self.data.kind == "ratings"
        self.csv_path, self.model_path = directory / "data.csv", directory / "model.cuvee"
        self.output = "--out", directory / "out.parquet"
        self.users = self.data.users.external_ids.head(_BATCH_USER_COUNT)
        self.item_index = int(self.data.rows.column_counts.argmax())
        self.user, self.item = self.users[0], self.data.items.external_ids[self.item_index]

    def iter_cases(self, parts: list[str]) -> Iterator[Case]:
        yield from self._iter_fit_cases()
        for part in parts:
            yield from getattr(self, f"_iter_{part}_cases")()

    def _iter_fit_cases(self) -> Iterator[Case]:
        csv_path, model_path = self.csv_path, self.model_path
        pl.scan_parquet(self.loaded.split.train).sink_csv(csv_path)
        items_path = self._write_table("items", make_item_table(self.data.items.external_ids))
        polars_seconds = measure_seconds(lambda: read_with_polars(csv_path))
        yield Case("`read`", lambda: cuvee.read(csv_path), polars_seconds, ("inspect", csv_path))

        def fit_model() -> None:
            self.model = cuvee.fit(self._copy_data(), self.recipe, items=items_path)

        command = "fit", csv_path, "--recipe", self.recipe, "--items", items_path
        yield Case("`fit`", fit_model, self._peer_fit_seconds, (*command, "--out", model_path))
        self.model.save(model_path)
        content, copy_path = model_path.read_bytes(), self.directory / "copy"
        seconds = measure_seconds(lambda: (hashlib.sha256(content), copy_path.write_bytes(content)))
        yield Case("`save`", lambda: self.model.save(model_path), seconds)
        self.read_seconds = measure_seconds(lambda: hashlib.sha256(model_path.read_bytes()))
        yield Case("`load`", lambda: cuvee.load(model_path), self.read_seconds)

    def _iter_single_cases(self) -> Iterator[Case]:
        svd, als = SVD(factors=_FACTORS, epochs=12), ImplicitALS(factors=_FACTORS, epochs=5)
        seconds = self._implicit.seconds["fit"]
        yield Case("`ImplicitALS.fit`", lambda: als.fit(self._copy_data()), seconds)
        if self.has_ratings:
            seconds = peers.run_libmf(self.loaded, _FACTORS).seconds
            yield Case("`SVD.fit`", lambda: svd.fit(self._copy_data()), seconds)

    def _iter_lists_cases(self) -> Iterator[Case]:
        model, path, seconds = self.model, self.model_path, self._implicit.seconds
        user, item = self.user, self.item
        yield Case(
            "`load`, first `recommend`",
            lambda: cuvee.load(path).recommend(user),
            self.read_seconds + seconds["recommend_one"],
            ("recommend", path, "--user", user),
        )
        users_path = self._write_table("users", pl.DataFrame({"user": self.users}))
        command = "recommend", path, "--for-users", users_path, *self.output
        batch, one_user = partial(model.recommend, self.users), partial(model.recommend, user)
        batch_seconds, one_user_seconds = seconds["recommend_batch"], seconds["recommend_one"]
        yield Case("`recommend`, batch", batch, batch_seconds, command)
        yield Case("`recommend`, one user", one_user, one_user_seconds)
        rules = model.rule_compiler.compile_rules(_RULES)
        yield Case("`recommend`, batch, rules", partial(batch, rules=rules), batch_seconds)
        yield Case("`recommend`, one user, rules", partial(one_user, rules=rules), one_user_seconds)
        history = self.data.items.external_ids.head(20).to_list()
        fold_in = partial(model.recommend, history=history)
        yield Case("`recommend`, fold-in", fold_in, seconds["fold_in"])
        command = "explain", path, "--user", user, "--item", item
        yield Case("`explain`", partial(model.explain, user, item), seconds["explain"], command)

    def _iter_related_cases(self) -> Iterator[Case]:
        model, path, seconds = self.model, self.model_path, self._implicit.seconds["similar"]
        yield Case(
            "`load`, first `similar`",
            lambda: cuvee.load(path).similar(self.item),
            self.read_seconds + seconds,
            ("similar", path, "--item", self.item),
        )
        model.similar(self.item)
        yield Case("`similar`, one item", partial(model.similar, self.item), seconds)
        items = self.data.items.external_ids.head(_BATCH_USER_COUNT)
        yield Case("`similar`, batch", partial(model.similar, items), len(items) * seconds)
        yield Case("`similar`, one user", partial(model.similar, user=self.user), seconds)
        yield Case(
            "`embeddings`",
            model.embeddings,
            measure_seconds(lambda: pl.DataFrame(self._implicit.item_factors)),
            ("export", path, "--embeddings", "items", *self.output),
        )

    def _iter_pairs_cases(self) -> Iterator[Case]:
        model, path, test = self.model, self.model_path, self.test
        subset = test.filter(pl.col("user").is_in(self.users.implode()))
        subset = subset if len(subset) else test.head(_BATCH_USER_COUNT)
        subset_path = self._write_table("subset", subset)
        seconds = self._implicit.seconds["recommend_batch"]
        command = "predict", path, subset_path, "--score", *self.output
        yield Case("`score`", partial(model.score, subset), seconds, command)
        command = "evaluate", path, subset_path
        yield Case("`evaluate`", partial(model.evaluate, subset), seconds, command)
        if self.has_ratings:
            seconds = measure_seconds(lambda: self._predict_with_numpy(test))
            command = "predict", path, self.loaded.split.test, *self.output
            yield Case("`predict`", partial(model.predict, test), seconds, command)
            yield Case("`predict`, interval", partial(model.predict, test, interval=0.8), seconds)

    def _iter_update_cases(self) -> Iterator[Case]:
        model, path = self.model, self.model_path
        new_rows = self.test.tail(max(len(self.test) // 5, 1))
        new_path = self._write_table("new", new_rows)
        command = "update", path, new_path, "--out", self.directory / "updated.cuvee"
        yield Case("`update`, 1%", partial(model.update, new_rows), self._peer_fit_seconds, command)
        report_path = self.directory / "report.html"
        command = "report", path, "--out", report_path
        yield Case("`report`", partial(model.report, report_path), None, command)

    def _iter_routes_cases(self) -> Iterator[Case]:
        """In this process, without the response cache. The baseline is an empty request."""
        options = {"event_store": self.directory / "events.db", "cache_mb": 0}
        pair = {"user": self.user, "item": self.item}
        bodies = {
            "/recommend": {"user": self.user},
            "/recommend/batch": {"requests": [{"user": user} for user in self.users[:100]]},
            "/similar": {"item": self.item},
            "/explain": pair,
            **({"/predict": {"pairs": [pair]}} if self.has_ratings else {}),
            "/events": {"events": [pair | {"value": 3}]},
        }
        with TestClient(create_app(Watcher(self.model_path), **options)) as client:

            def post_request(route: str) -> None:
                client.post(route, json=bodies[route]).raise_for_status()

            seconds = measure_seconds(lambda: client.get("/ready"))
            for route in bodies:
                yield Case(f"`POST {route}`", partial(post_request, route), seconds)
            yield Case("`POST /recommend`, live", partial(post_request, "/recommend"), seconds)

    def _iter_repeated_cases(self) -> Iterator[Case]:
        count, recipe, csv_path = _REPEATED_FIT_COUNT, self.recipe, self.csv_path
        name, seconds = "SVD" if self.has_ratings else "ImplicitALS", count * self._peer_fit_seconds
        output = "--out", self.directory / "tuned.toml"
        yield Case(
            "`tune`",
            lambda: cuvee.tune(self._copy_data(), name, trials=count),
            seconds,
            ("tune", csv_path, "--model", name, "--trials", count, *output),
        )
        yield Case(
            "`cross_validate`",
            lambda: cuvee.cross_validate(self._copy_data(), name, folds=count),
            seconds,
            ("cross-validate", csv_path, "--model", name, "--folds", count),
        )
        yield Case(
            "`backtest`",
            lambda: cuvee.backtest(csv_path, recipe, windows=count),
            seconds,
            ("backtest", csv_path, "--recipe", recipe, "--windows", count),
        )

    def _copy_data(self) -> cuvee.Ratings:
        return peers.copy_without_caches(self.data)

    def _write_table(self, name: str, table: pl.DataFrame) -> Path:
        table.write_parquet(path := self.directory / f"{name}.parquet")
        return path

    @cached_property
    def _implicit(self) -> peers.ImplicitResult:
        queries = {"user_count": len(self.users), "query_item": self.item_index}
        return peers.run_implicit_als(self.data, _FACTORS, 10, 2, epochs=5, **queries)

    @property
    def _peer_fit_seconds(self) -> float:
        return self._implicit.seconds["fit"]

    def _predict_with_numpy(self, pairs: pl.DataFrame) -> np.ndarray:
        """The lower bound: Polars maps ids to indices, and NumPy multiplies one model's factors."""
        vectors = []
        for column, ids, factors in (
            ("user", self.data.users, self._implicit.user_factors),
            ("item", self.data.items, self._implicit.item_factors),
        ):
            indices = pairs[column].replace_strict(ids.external_ids, np.arange(len(ids)), default=0)
            vectors.append(factors[indices.to_numpy()])
        return np.vecdot(*vectors)
