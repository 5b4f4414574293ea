"""Every rating model at its defaults: test RMSE, and in brackets the seconds to fit."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import Row, Split
from benchmarks.synthetic import make_netflix_split
from cuvee import models as m

MODELS = [
    m.Baseline(),
    m.GlobalEffects(),
    m.GlobalEffects(time_aware=True),
    m.GlobalEffects() >> m.ItemKNN(),
    m.UserKNN(),
    m.FactoredUserKNN(),
    m.ItemRidge(),
    m.SVD(),
    m.AUF(),
    m.ALS(),
    m.BatchMF(method="cg"),
    m.BatchMF(method="lbfgs"),
    m.AFM(values=False),
    m.AFM(values=True),
    m.SVDpp(),
    m.SVDe(),
    m.RBM(),
    m.RBM(visible="gaussian"),
    m.ItemKNN(),
    m.RBM() >> m.ItemKNN(),
    m.BayesianMF(),
    m.BayesianMF(likelihood="probit"),
]


def run(splits: list[Split], only: str = "") -> Iterator[Row]:
    warm_up = make_netflix_split(20_000, 200)
    loaded = [peers.LoadedSplit(split) for split in splits or [make_netflix_split(1_000_000)]]
    for model in (model for model in MODELS if only in repr(model)):
        model.fit(warm_up.train).predict(warm_up.test)  # Loads the kernels.
        row = {"Model": f"`{model!r}`"}
        for data in loaded:
            result = peers.run_cuvee(data, model)
            row[data.split.name] = f"{result.rmse:.4f} ({result.seconds:.1f})"
        yield row
