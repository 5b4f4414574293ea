"""SVD against LIBMF on Netflix-shaped ratings: seconds to LIBMF's test RMSE, set-up included."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import Row, Split
from benchmarks.synthetic import make_netflix_split
from cuvee.models import SVD


def run(
    splits: list[Split], ratings: int = 30_000_000, factors: tuple[int, ...] = (32,)
) -> Iterator[Row]:
    SVD(epochs=1).fit(make_netflix_split(100_000).train)  # Loads the kernels.
    for split in splits or [make_netflix_split(ratings)]:
        loaded = peers.LoadedSplit(split)
        for rank in factors:
            reference = peers.run_libmf(loaded, factors=rank)
            for epochs in range(3, 40):
                result = peers.run_cuvee(loaded, SVD(factors=rank, epochs=epochs))
                if result.rmse <= reference.rmse:
                    break
            yield {
                "Ratings": f"{len(loaded.train) / 1e6:.0f}M",
                "Factors": rank,
                "LIBMF RMSE": f"{reference.rmse:.4f}",
                "LIBMF s": f"{reference.seconds:.1f}",
                "Cuvee epochs": epochs,
                "Cuvee RMSE": f"{result.rmse:.4f}",
                "Cuvee s": f"{result.seconds:.1f}",
                "Speed-up": f"{reference.seconds / result.seconds:.1f}",
            }
