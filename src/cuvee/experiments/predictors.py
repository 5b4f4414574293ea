"""The blending paper's Tables 1 to 3: the algorithms, the 18 predictors and their weights."""

from functools import partial

import numpy as np

from cuvee.blend import Inputs, Ridge
from cuvee.experiments.result import ExperimentResult, Row
from cuvee.experiments.study import Study
from cuvee.experiments.timing import measure_min_seconds, time_training
from cuvee.models import AFM, RBM, SVD, FactoredUserKNN, GlobalEffects, ItemKNN, SVDe, UserKNN
from cuvee.store.codec import encode_document

_MAX_USER_KNN_USERS = 50_000


def measure_costs(study: Study) -> ExperimentResult:
    user_knn = UserKNN if len(study.data.users) <= _MAX_USER_KNN_USERS else FactoredUserKNN
    model_classes = ItemKNN, user_knn, SVD, AFM, SVDe, RBM, GlobalEffects
    validation_pairs, test_pairs = study.validation.to_pairs(), study.test.to_pairs()
    rows: list[Row] = []
    columns = []
    for model_class in model_classes:
        fitted, _, seconds = time_training(study, model_class())
        columns.append((fitted.predict(validation_pairs), fitted.predict(test_pairs)))
        prediction_seconds = measure_min_seconds(partial(fitted.predict, test_pairs), 3)
        rows.append(
            {
                "algorithm": model_class.__name__,
                "test": study.compute_rmse(columns[-1][1]),
                "seconds to train": seconds,
                "µs a prediction": 1e6 * prediction_seconds / len(test_pairs),
                "MB": sum(array.nbytes for array in encode_document(fitted)[1].values()) / 1e6,
            }
        )
    validation_values, test_values = (
        np.column_stack(predictions) for predictions in zip(*columns, strict=True)
    )
    inputs = Inputs(
        validation_values,
        tuple(model_class.__name__ for model_class in model_classes),
        len(model_classes),
    )
    error = study.compute_rmse(
        Ridge().train(inputs, study.validation.value, study.seed).predict(test_values)
    )
    rows.append(dict.fromkeys(rows[0]) | {"algorithm": "linear blend", "test": error})
    note = "Each algorithm alone, at its default settings. MB is the size of the fitted model."
    return ExperimentResult("Table 1: the algorithms and their costs", note, rows)


def evaluate_predictors(study: Study) -> ExperimentResult:
    (validation_inputs, test_inputs), members = (
        study.split_inputs(),
        study.fit_result.recipe.members,
    )
    rows = [
        {
            "predictor": name,
            "validation": study.compute_rmse(
                validation_inputs.values[:, column], study.blend_target
            ),
            "test": study.compute_rmse(test_inputs.values[:, column]),
            "chain": " >> ".join(type(stage).__name__ for stage in members[name].stages),
        }
        for column, name in enumerate(validation_inputs.names[: validation_inputs.members])
    ]
    return ExperimentResult(
        "Table 2: the predictors", "RMSE on the validation set and the test set.", rows
    )


def fit_linear_weights(study: Study) -> ExperimentResult:
    validation_inputs, _ = study.split_inputs()
    linear = Ridge().train(validation_inputs, study.blend_target, study.seed)
    named_weights = [
        *zip(validation_inputs.names, linear.weights, strict=True),
        ("constant", linear.intercept),
    ]
    metrics = study.evaluate_blender(Ridge())
    note = (
        f"Ridge regression on the raw inputs, with {linear.scores[-1].chosen}. Its RMSE is "
        f"{metrics['validation']:.5f} in cross-validation and {metrics['test']:.5f} on the test."
    )
    rows = [{"input": name, "weight": float(weight)} for name, weight in named_weights]
    return ExperimentResult("Table 3: the linear blend", note, rows)
