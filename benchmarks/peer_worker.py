"""The reference libraries, each in its fastest fair configuration.

`harness.call_peer` runs these functions in the peers' own interpreter, which may be an older
Python without Cuvee. So this file imports nothing of Cuvee's and keeps to Python 3.11 syntax.
Arguments and results are NumPy arrays and built-in types.

Each timer starts with the indexed ratings in memory, in the library's own input format. Common
arguments: `train` is (user indices, item indices, ratings), `test` is (user indices, item
indices), and `shape` is (user count, item count).
"""

import ctypes
import importlib.util
import time
from pathlib import Path

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

_SHORT_CALL_SECONDS = 0.2


def run_libmf(train, test, shape, factors, penalty, epochs, threads):
    """Call LIBMF's `mf_train` directly, because its Python wrapper copies the ratings."""
    c_int, c_float, c_bool = ctypes.c_int, ctypes.c_float, ctypes.c_bool
    c_matrix = ctypes.POINTER(c_float)
    mf_problem = _define_struct(m=c_int, n=c_int, nnz=ctypes.c_longlong, R=ctypes.c_void_p)
    mf_model = _define_struct(
        fun=c_int, m=c_int, n=c_int, k=c_int, b=c_float, P=c_matrix, Q=c_matrix
    )
    mf_parameter = _define_struct(
        **dict.fromkeys(["fun", "k", "nr_threads", "nr_bins", "nr_iters"], c_int),
        **dict.fromkeys(["lambda_p1", "lambda_p2", "lambda_q1", "lambda_q2", "eta"], c_float),
        **dict.fromkeys(["do_nmf", "quiet", "copy_data"], c_bool),
    )
    site_packages = Path(importlib.util.find_spec("libmf").origin).parent.parent
    library = ctypes.CDLL(str(min(site_packages.glob("libmf*.so"))))
    library.mf_train.restype = ctypes.POINTER(mf_model)
    user, item, rating = train
    nodes = np.column_stack([user, item, rating.view(np.int32)])
    problem = mf_problem(*shape, len(nodes), nodes.ctypes.data)
    parameters = mf_parameter(k=factors, nr_threads=threads, nr_bins=20, nr_iters=epochs)
    parameters.lambda_p2 = parameters.lambda_q2 = penalty
    parameters.eta, parameters.quiet = 0.1, True
    model, seconds = _time_call(
        lambda: library.mf_train(ctypes.byref(problem), parameters).contents
    )
    user_factors = np.ctypeslib.as_array(model.P, (model.m, model.k))[test[0]]
    item_factors = np.ctypeslib.as_array(model.Q, (model.n, model.k))[test[1]]
    return np.nan_to_num((user_factors * item_factors).sum(axis=1), nan=model.b), seconds


def run_surprise(train, test, scale, algorithm, options):
    """Return one of Surprise's algorithms' predictions, fit seconds and predict seconds."""
    import pandas as pd
    import surprise

    frame = pd.DataFrame(dict(zip(("user", "item", "rating"), train, strict=True)))
    dataset = surprise.Dataset.load_from_df(frame, surprise.Reader(rating_scale=scale))
    trainset = dataset.build_full_trainset()
    model, seconds = _time_call(lambda: getattr(surprise, algorithm)(**options).fit(trainset))
    pairs = list(zip(test[0].tolist(), test[1].tolist(), strict=True))
    predictions, predict_seconds = _time_call(lambda: [model.predict(*pair).est for pair in pairs])
    return np.array(predictions), seconds, predict_seconds


def run_cmfrec(train, test, shape, factors, penalty, epochs, threads):
    """Fit cmfrec's ALS in single precision, by conjugate gradient."""
    from cmfrec import CMF

    ratings = sparse.coo_matrix((train[2], train[:2]), shape)
    model = CMF(k=factors, lambda_=penalty, scale_lam=True, niter=epochs, nthreads=threads)
    model.set_params(use_float=True, finalize_chol=False, precompute_for_predictions=False)
    with threadpool_limits(1, "blas"):
        _, seconds = _time_call(lambda: model.fit(ratings))
    return model.predict(*test), seconds


def run_myfm(train, test, shape, days, levels, rank, sweeps, threads):
    """Fit myFM's Bayesian timeSVD++ flipped: ordered probit if `levels` is given.

    `days` holds the day of each training row and then of each test row, or is None. Prediction
    evaluates every sample, so the returned seconds include it. The predictions of ordered probit
    are the probabilities of `levels`.
    """
    import myfm

    user, item, rating = train
    interactions = sparse.csr_matrix((np.ones(len(user)), (user, item)), shape)
    side_features, group_sizes = [], []
    for history in (interactions, interactions.T.tocsr()):
        norms = np.sqrt(np.maximum(np.diff(history.indptr), 1))[:, None]
        features = [sparse.eye(len(norms)), history.multiply(1 / norms)]
        side_features.append(sparse.hstack(features, "csr"))
        group_sizes += history.shape
    train_days = test_days = None
    if days is not None:
        distinct_days, day_index = np.unique(days, return_inverse=True)
        one_hot_days = sparse.eye(len(distinct_days), format="csr")[day_index]
        train_days, test_days = one_hot_days[: len(user)], one_hot_days[len(user) :]
        group_sizes.insert(0, len(distinct_days))
    train_blocks, test_blocks = (
        [myfm.RelationBlock(*block) for block in zip(indices, side_features, strict=True)]
        for indices in ((user, item), test)
    )
    if levels is None:
        model, target = myfm.MyFMRegressor(rank), rating.astype(float)
    else:
        model, target = myfm.MyFMOrderedProbit(rank), np.searchsorted(levels, rating)
    options = {"n_iter": sweeps, "n_kept_samples": max(sweeps - 10, 1), "group_shapes": group_sizes}

    def fit_and_predict():
        model.fit(train_days, target, train_blocks, **options)
        if levels is None:
            return model.predict(test_days, test_blocks, n_workers=threads)
        return model.predict_proba(test_days, test_blocks)

    return _time_call(fit_and_predict)


def run_implicit_als(
    offsets, indices, shape, factors, penalty, confidence, epochs, threads, user_count, query_item
):
    """Fit implicit's ALS to a binary CSR matrix; return both factor matrices and seconds by call.

    Top-10 is timed for the first `user_count` users, unless that is 0. The single queries are
    timed if `query_item` is not None.
    """
    from implicit.cpu.als import AlternatingLeastSquares

    seen = sparse.csr_matrix((np.ones(len(indices), np.float32), indices, offsets), shape)
    options = {"iterations": epochs, "num_threads": threads, "random_state": 0}
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors, penalty, confidence, **options)
        seconds = {"fit": _time_call(lambda: model.fit(seen, show_progress=False))[1]}
        calls = {}
        if user_count:
            users, user_items = np.arange(user_count), seen[:user_count]
            calls["recommend_batch"] = lambda: model.recommend(users, user_items)
        if query_item is not None:
            first_row = seen[[0]]
            history = sparse.csr_matrix(np.arange(shape[1]) < 20, dtype=np.float32)
            calls["recommend_one"] = lambda: model.recommend(0, first_row)
            calls["fold_in"] = lambda: model.recommend(0, history, recalculate_user=True)
            calls["similar"] = lambda: model.similar_items(query_item)
            calls["explain"] = lambda: model.explain(0, first_row, query_item)
        seconds |= {name: measure_seconds(call) for name, call in calls.items()}
    return model.user_factors, model.item_factors, seconds


def run_mlp(inputs, target, test_inputs, hidden_count, activation):
    """Fit scikit-learn's `MLPRegressor` with one hidden layer, on one thread."""
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    network = MLPRegressor(
        hidden_layer_sizes=(hidden_count,), activation=activation, random_state=0
    )
    pipeline = make_pipeline(StandardScaler(), network)
    with threadpool_limits(1):
        _, seconds = _time_call(lambda: pipeline.fit(inputs, target))
    return pipeline.predict(test_inputs), seconds


def _define_struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _time_call(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measure_seconds(call):
    """Return the seconds of `call`; for a short one, the minimum of four runs."""
    seconds = _time_call(call)[1]
    if seconds > _SHORT_CALL_SECONDS:
        return seconds
    return min(seconds, *(_time_call(call)[1] for _ in range(3)))
