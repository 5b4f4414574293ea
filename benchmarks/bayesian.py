"""`BayesianMF()` against myFM, which is run once for each number of sweeps."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import Row, Split
from benchmarks.synthetic import make_netflix_split
from cuvee.models import BayesianMF


def run(
    splits: list[Split], rank: int = 10, sweeps: tuple[int, ...] = (200,), probit: bool = True
) -> Iterator[Row]:
    BayesianMF(epochs=3).fit(make_netflix_split(20_000, 200).train)  # Loads the kernels.
    for split in splits or [make_netflix_split(100_000, 2000)]:
        loaded = peers.LoadedSplit(split)
        result = peers.run_cuvee(loaded, BayesianMF())
        for sweep_count in sweeps:
            reference = peers.run_myfm(loaded, rank, sweep_count, probit)
            yield {
                "Split": split.name,
                "myFM rank, sweeps": f"{rank}, {sweep_count}",
                "myFM RMSE": f"{reference.rmse:.4f}",
                "myFM s": f"{reference.seconds:.0f}",
                "Cuvee RMSE": f"{result.rmse:.4f}",
                "Cuvee s": f"{result.seconds + result.predict_seconds:.1f}",
            }
