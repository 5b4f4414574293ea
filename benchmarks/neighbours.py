"""Global effects and item KNN against Surprise's KNNBaseline: RMSE, fit and predict seconds."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import Row, Split
from cuvee.models import GlobalEffects, ItemKNN

_SURPRISE_OPTIONS = {
    "sim_options": {"name": "pearson_baseline", "user_based": False},
    "verbose": False,
}


def run(splits: list[Split]) -> Iterator[Row]:
    for split in splits:
        loaded = peers.LoadedSplit(split)
        reference = peers.run_surprise(loaded, "KNNBaseline", **_SURPRISE_OPTIONS)
        # The minimum of three runs excludes compilation.
        cuvee_result = peers.run_cuvee(loaded, GlobalEffects() >> ItemKNN(), repeats=3)
        for name, result in (
            ("Surprise KNNBaseline", reference),
            ("GlobalEffects >> ItemKNN", cuvee_result),
        ):
            yield {
                "split": split.name,
                "model": name,
                "RMSE": f"{result.rmse:.4f}",
                "fit seconds": f"{result.seconds:.3f}",
                "predict seconds": f"{result.predict_seconds:.3f}",
                "fit speed-up": f"{reference.seconds / result.seconds:.1f}",
                "predict speed-up": f"{reference.predict_seconds / result.predict_seconds:.1f}",
            }
