"""The fitted recommender, as users hold it: external ids in, external ids out."""

from collections.abc import Iterator
from functools import cached_property
from os import PathLike
from typing import Any

import polars as pl

from cuvee import store
from cuvee.arrays import Floats
from cuvee.compute.threads import limit_threads
from cuvee.data.catalogue import Catalogue
from cuvee.data.metadata import Dataset, DatasetMetadata, require_histories
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fitted_graph import FittedModelGraph
from cuvee.ensemble.recipe import Recipe
from cuvee.errors import CuveeError
from cuvee.prediction.predictor import RatingEnsemble
from cuvee.prediction.results import RatingEvaluation
from cuvee.ranking.baselines import compute_cold_start_scores
from cuvee.ranking.batch import BatchRecommender
from cuvee.ranking.config import Order
from cuvee.ranking.feedback import get_relevance_threshold
from cuvee.ranking.ranker import PopularityRanker, Ranker, RankingOptions, RatingRanker
from cuvee.ranking.rules import CompiledRules, RuleCompiler, RulesSource
from cuvee.ranking.summary import RankingEvaluation
from cuvee.ranking.user_segments import build_cold_user_ranker
from cuvee.recipes.toml import to_toml
from cuvee.recommender.embeddings import EmbeddingSide, export_embeddings
from cuvee.recommender.evaluate import (
    evaluate_rankings,
    evaluate_ratings,
    read_test_set,
    remove_training_rows,
    resolve_relevance_threshold,
)
from cuvee.recommender.explain import explain_item
from cuvee.recommender.fold_in import read_histories
from cuvee.recommender.predict import predict_ratings
from cuvee.recommender.queries import read_queries
from cuvee.recommender.recommend import iter_recommendations
from cuvee.recommender.remote import iter_on_cluster
from cuvee.recommender.request import build_request, get_known_index, is_nameless, validate_k
from cuvee.recommender.score import score_pairs
from cuvee.recommender.similar import SimilaritySearch
from cuvee.recommender.update import update_recommender
from cuvee.recommender.update_state import UpdateState
from cuvee.related import Relation
from cuvee.stored import Stored
from cuvee.tables.ranked_lists import read_ranked_lists
from cuvee.tables.read_options import ReadOptions
lazy from cuvee.report import render_notebook_summary, write_report


class Recommender(Stored, tag="recommender"):
    """What `cuvee.fit` and `cuvee.load` return. It is immutable, so threads may share it.

    Its methods take an item by its id or, if the model has titles, by its title. They raise
    `CuveeError` for invalid arguments and for tables that cannot be read.
    """

    ratings: Dataset
    """The data that it was fitted on."""
    recipe: Recipe
    """The recipe, with every open hyperparameter as fitting chose it."""
    seed: int
    predictor: RatingEnsemble | None
    """Predicts ratings. A model of events has none."""
    summary: RatingEvaluation | None = None
    ranker: Ranker | None = None
    """Ranks items. Without one, they are ordered by predicted rating."""
    list_summary: RankingEvaluation | None = None
    update_state: UpdateState | None = None
    """Erasures, applied files and event-store cursors."""

    def __repr__(self) -> str:
        return f"<Recommender of {', '.join(self.recipe.members)} on {repr(self.ratings)[1:]}"

    def check_invariants(self) -> None:
        if self.predictor is None and self.ranker is None:
            raise ValueError("Recommender.predictor and Recommender.ranker are both None")

    def predict(
        self,
        pairs: Any,
        *,
        history: Any = None,
        interval: float | None = None,
        probabilities: bool = False,
        at_least: float | None = None,
        threads: int | None = None,
        **read_options: Any,
    ) -> Any:
        """Return a rating within the scale for each row of a table.

        An unknown user or item gets what is known of the other.

        Args:
            pairs: A table of users, items and optional times.
            history: As in `recommend`. Its users are predicted from it alone, and a nameless one
                stands for every unknown user.
            interval: The coverage of a prediction interval, such as 0.8. Adds `lower` and `upper`.
            probabilities: Adds `probability_LEVEL` for each level of a discrete scale.
            at_least: A rating. Adds `probability_at_least_RATING`.
            threads: By default, all cores.
            **read_options: The options of `cuvee.read`, for `pairs`.

        Returns:
            A float32 array of shape (rows,). With `interval`, `probabilities` or `at_least`, a
            Polars data frame of `prediction` and the added columns.

        Raises:
            CuveeError: The model predicts no ratings, or has no calibration for added columns.
        """
        predictor = self._require_predictor()
        with limit_threads(threads):
            histories = self.read_histories(history)
            queries = read_queries(pairs, self.ratings, self.catalogue, histories, read_options)
            return predict_ratings(predictor, queries, interval, probabilities, at_least)

    def score(
        self,
        pairs: Any,
        *,
        history: Any = None,
        repeats: bool = False,
        threads: int | None = None,
        **read_options: Any,
    ) -> Floats:
        """Return the score that `recommend` gives each row of a table of users and items.

        Scores compare the items of one user. An unknown item gets NaN. Without `repeats`, an item
        that the user already has gets a score that is not reranked. The other arguments are those
        of `predict`.
        """
        with limit_threads(threads):
            histories = self.read_histories(history)
            queries = read_queries(pairs, self.ratings, self.catalogue, histories, read_options)
            return score_pairs(self.build_batch_recommender, queries, repeats)

    def embeddings(
        self, of: EmbeddingSide = "items", *, base_model: str | None = None
    ) -> pl.DataFrame:
        """Return each item's or user's id, a rating model's `bias`, and `factor_0`, `factor_1`, ...

        Args:
            of: "items" or "users".
            base_model: The name of a factorization base model. By default, the first of those that
                predict ratings, or else of those that rank.

        Raises:
            CuveeError: There is no such base model.
        """
        graphs = [self.predictor.base_models] if self.predictor else []
        return export_embeddings([*graphs, self._ranking_models], self.ratings, of, base_model)

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> pl.DataFrame:
        """Return the top `k` items for one user, several or all: user, item, rank, score, title.

        It takes the options of `recommend_in_pieces`. If some user has no history, the further
        column `popular` marks the rows that are popular items.
        """
        return pl.concat(self.recommend_in_pieces(users, k, **options))

    def recommend_in_pieces(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        only: Any = None,
        exclude: Any = None,
        repeats: bool = False,
        by: Order = "blend",
        rules: RulesSource | CompiledRules = None,
        offset: int = 0,
        threads: int | None = None,
        client: Any = None,
        **read_options: Any,
    ) -> Iterator[pl.DataFrame]:
        """Yield the table of `recommend` in chunks of bounded size.

        Args:
            users: An id or several. By default everyone: in the model, or in `history`.
            k: The number of items for each user, as far as items remain.
            history: New users to recommend for: {item: rating or count}, a list of items with the
                latest last, or a table or file, which may hold many users and times.
            only: The only items allowed. A table or file may say how many are in stock. With a
                user column, it restricts only the users that it names.
            exclude: Items never to recommend; with a user column, only to that user.
            repeats: Allow items that the user already has.
            by: "rating" orders by the predicted rating alone.
            rules: `BusinessRules`, a dict of them, or the path of a TOML file.
            offset: Skip this many items of each list, for pagination.
            threads: By default, all cores.
            client: A Dask client, or a scheduler's address, to distribute the work over.
            **read_options: The options of `cuvee.read`, for `history` or else for tables of ids.
        """
        request = build_request(
            self.catalogue,
            k,
            users=users,
            only=only,
            exclude=exclude,
            repeats=repeats,
            rules=self.rule_compiler.compile_rules(rules),
            offset=offset,
            read_options=read_options if history is None else {},
        )
        if history is None and not repeats:
            require_histories(self.ratings)
        with limit_threads(threads):
            histories = None if history is None else self.read_histories(history, **read_options)
            recommender = self.build_batch_recommender(histories, by)
        return iter_on_cluster(client, iter_recommendations(recommender, request, threads))

    def similar(self, item: Any = None, k: int = 10, **options: Any) -> pl.DataFrame:
        """Return the `k` related items of one item, several or all: item, rank, score, title.

        It takes the options of `similar_in_pieces`. Unless `item` is one id, the first column is
        `source_item`. Scores are from 0 to 1.
        """
        return pl.concat(self.similar_in_pieces(item, k, **options))

    def similar_in_pieces(
        self,
        item: Any = None,
        k: int = 10,
        *,
        user: Any = None,
        by: Relation = "blend",
        only: Any = None,
        exclude: Any = None,
        rules: RulesSource | CompiledRules = None,
        offset: int = 0,
        threads: int | None = None,
        **read_options: Any,
    ) -> Iterator[pl.DataFrame]:
        """Yield the table of `similar` in chunks of bounded size.

        `only`, `exclude`, `rules`, `offset` and `threads` are as in `recommend_in_pieces`.

        Args:
            item: An id, several, or a table of them. By default, every item.
            k: The number of related items for each, as far as there is evidence.
            user: Return the users most similar to this one instead: user, rank, score.
            by: "baskets" (bought together), "users" (customers also liked), "content"
                (alternatives), or "blend", which is learned on held-out baskets.
            **read_options: The options of `cuvee.read`, for the tables of items.
        """
        return self.similarity_search.iter_tables(
            item,
            k,
            user=user,
            by=by,
            only=only,
            exclude=exclude,
            rules=self.rule_compiler.compile_rules(rules),
            offset=offset,
            threads=threads,
            read_options=read_options,
        )

    def explain(
        self,
        user: Any = None,
        item: Any = None,
        k: int = 5,
        *,
        history: Any = None,
        threads: int | None = None,
        **read_options: Any,
    ) -> pl.DataFrame:
        """Return up to `k` items of the user's history that count most toward `item`.

        Args:
            user: An id. It may be left out with the `history` of one user.
            item: The recommended item.
            history: As in `recommend`.
            **read_options: The options of `cuvee.read`, for `history`.

        Returns:
            item, rank, any title, `score` (how much lower `item` would score without this one),
            and `value` (the user's rating or count).
        """
        target, k = get_known_index(self.catalogue, item, "item"), validate_k(k)
        with limit_threads(threads):
            recommender = self.build_batch_recommender(self.read_histories(history, **read_options))
            users = require_histories(recommender.data).users
            is_only_user = history is not None and len(users) == 1
            is_only_user = is_only_user and (user is None or is_nameless(users))
            index = 0 if is_only_user else get_known_index(users, user, "user")
            return explain_item(self._ranking_models, self.ratings, recommender, index, target, k)

    def update(
        self,
        data: Any = None,
        *,
        remove_users: Any = None,
        remove_items: Any = None,
        items: Any = None,
        users: Any = None,
        event_store: Any = None,
        threads: int | None = None,
        **read_options: Any,
    ) -> Recommender:
        """Return a new model with rows added and users or items removed, without a full fit.

        The base models are updated; the blenders and rerankers stay as they are.

        Args:
            data: A table of new ratings or events. Rows that the model already has are skipped.
            remove_users: Ids, or a table of them. Their earlier rows stay out of later updates.
            remove_items: Ids, or a table of them.
            items: A table of new items or of changed attributes.
            users: The same for users.
            event_store: The path or URL of a server's event store, whose new changes are applied.
            threads: By default, all cores.
            **read_options: Override the read options of the fit. They apply to `data`, else to
                `items` and `users`, else to the tables of ids.

        Raises:
            CuveeError: A table cannot be read, its values do not fit the model, or no
                interaction would remain.
        """
        with limit_threads(threads):
            return update_recommender(
                self,
                data,
                remove_users=remove_users,
                remove_items=remove_items,
                items=items,
                users=users,
                event_store=event_store,
                **read_options,
            )

    def evaluate(
        self,
        test: Any,
        *,
        k: int = 10,
        repeats: bool = False,
        liked: float | None = None,
        by: Order = "blend",
        history: Any = None,
        compare: Any = None,
        threads: int | None = None,
        **read_options: Any,
    ) -> dict[str, Any]:
        """Return the errors on held-out ratings, and the top-`k` metrics beside the baselines'.

        Args:
            test: A table of held-out rows. Those that the model was fitted on are not scored.
            liked: The lowest relevant rating. By default, the mean rating.
            history: As in `recommend`. Its users take the place of the model's.
            compare: A table of lists made elsewhere: user, item, and optionally rank or score.
            **read_options: The options of `cuvee.read`, for `test`.

        Returns:
            `rmse` and `mae` for ratings; the ranking metrics, such as `ndcg`; those of
            `popularity` and, with times, `trending`; `baseline`, which names the stronger of
            those; those of `compare`; and `overlap`, the number of rows that were not scored.
        """
        options = RankingOptions(validate_k(k), repeats)
        liked = resolve_relevance_threshold(self.ratings, liked, self.relevance_threshold)
        with limit_threads(threads):
            test = read_test_set(self.ratings, test, read_options)
            external_lists = None
            if compare is not None:
                require_histories(self.ratings)
                external_lists = read_ranked_lists(compare, ReadOptions.from_keywords(read_options))
            recommender = self.build_batch_recommender(self.read_histories(history), by)
            data, predictor = recommender.data, self.predictor
            test, overlap = remove_training_rows(test, data)
            result: dict[str, Any] = {"overlap": overlap}
            if predictor is not None:
                predictor = (
                    predictor if history is None else predictor.for_users(require_histories(data))
                )
                result |= evaluate_ratings(self.ratings, data.users, test, predictor)
            # Only the partitions know which items the rankings would have to leave out.
            if not (isinstance(data, DatasetMetadata) and predictor and not repeats):
                result |= evaluate_rankings(
                    recommender, self.ratings, test, options, liked, external_lists
                )
            return result

    def table(self) -> pl.DataFrame:
        """Return what `fit` measured for each base model and the blend: RMSE, or else NDCG."""
        if (summary := self.summary if self.predictor else self.list_summary) is None:
            raise CuveeError("this model holds no metrics from held-out rows")
        return summary.table()

    def recipe_toml(self) -> str:
        """Return the recipe as TOML, to edit and run again."""
        return to_toml(self.recipe)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file with all that the model needs, users' histories included."""
        store.save(self, path, verify=True)

    def report(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page about the model, which names no user."""
        write_report(self, path)

    def _repr_html_(self) -> str:
        return render_notebook_summary(self)

    @cached_property
    def catalogue(self) -> Catalogue:
        """The items, to look up by id or by title."""
        return Catalogue.from_ratings(self.ratings)

    @cached_property
    def rule_compiler(self) -> RuleCompiler:
        """Binds business rules to this model's items."""
        return RuleCompiler(self.ratings, self.catalogue)

    @cached_property
    def similarity_search(self) -> SimilaritySearch:
        """Answers `similar`, also at the level of indices."""
        return SimilaritySearch(
            self.ratings, self.catalogue, self._ranking_models, self.relevance_threshold
        )

    @cached_property
    def relevance_threshold(self) -> float:
        """The lowest rating that counts as liked."""
        if self.ranker is not None:
            return self.ranker.scorer.liked
        return get_relevance_threshold(self.ratings, None)

    def read_histories(self, history: Any, **read_options: Any) -> Ratings | None:
        """Return the `history` argument of `recommend` over this model's items."""
        if history is None:
            if read_options:
                raise CuveeError(f"the read options {', '.join(read_options)} require a history")
            return None
        return read_histories(
            history, self.ratings, self.catalogue, self.relevance_threshold, **read_options
        )

    def build_batch_recommender(
        self, histories: Ratings | None, by: Order = "blend"
    ) -> BatchRecommender:
        """Return the index-level recommender for `histories`, or for the stored users."""
        if by not in ("blend", "rating"):
            raise CuveeError(f"items are ordered by blend or by rating, not by {by!r}")
        data = self.ratings if histories is None else histories
        model = self.ranker if self.ranker and by == "blend" else self._require_predictor()
        model = model if histories is None else model.for_users(histories)
        ranker = model if isinstance(model, Ranker) else RatingRanker(model, data, self.ratings.now)
        return BatchRecommender(data, ranker, self._popularity_ranker.for_users(data))

    @property
    def _ranking_models(self) -> FittedModelGraph:
        return self.ranker.scorer.members if self.ranker else self._require_predictor().base_models

    @cached_property
    def _popularity_ranker(self) -> PopularityRanker:
        scores = compute_cold_start_scores(self.ratings, self._ranking_models)
        return build_cold_user_ranker(scores, self.ratings)

    def _require_predictor(self) -> RatingEnsemble:
        if self.predictor is None:
            raise CuveeError(
                "this model predicts no ratings: it has only implicit-feedback base models; "
                "use recommend() or score()"
            )
        return self.predictor


def load(path: str | PathLike[str]) -> Recommender:
    """Read a model file of any released format.

    Raises:
        CuveeError: The file is missing, damaged or of a newer format.
    """
    return store.load(path, Recommender)
