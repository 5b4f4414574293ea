"""The note's comparison of optimizers, and its open questions about accuracy."""

from collections.abc import Mapping
from typing import Any

from cuvee.compute.threads import limit_threads
from cuvee.experiments.result import ExperimentResult, Plot, Row
from cuvee.experiments.study import Study
from cuvee.experiments.timing import list_thread_counts, time_training
from cuvee.models import SVD, Baseline, BatchMF, Stopping
from cuvee.models.base import Model, TrainingContext

_MAX_EPOCHS = 1000
_NOTE_DECAY = 0.98
_NOTE_RATE = 0.01
"""The note does not give its initial learning rate."""
_UNIFORM_RATES: dict[str, Any] = {"user_damping": 0.0, "item_damping": 0.0}


def compare_optimizers(study: Study) -> ExperimentResult:
    stopping_options: dict[str, Any] = {"epochs": _MAX_EPOCHS, "stop": _build_stopping_rule()}
    models = {
        "SGD": SVD(learning_rate=_NOTE_RATE, decay=_NOTE_DECAY, **stopping_options),
        "CG": BatchMF(method="cg", **stopping_options),
        "L-BFGS": BatchMF(method="lbfgs", **stopping_options),
        "SGD, default schedule": SVD(),
    }
    datasets = {"training": study.training, "validation": study.validation, "test": study.test}
    rows: list[Row] = []
    for name, model in models.items():
        for thread_count in list_thread_counts():
            with limit_threads(thread_count):
                fitted, context, seconds = time_training(study, model)
            costs = {
                "cores": thread_count,
                "seconds": seconds,
                "epochs": len(context.training_curve),
            }
            errors = {
                label: study.compute_rmse(fitted.predict(dataset.to_pairs()), dataset.value)
                for label, dataset in datasets.items()
            }
            rows.append({"algorithm": name, **costs, **errors})
    note = (
        "32 factors and default penalties. All but the last run until an epoch takes less than "
        "0.0001 standard deviations off the training error."
    )
    plot = Plot("cores", "seconds", "algorithm")
    return ExperimentResult("SGD against conjugate gradient", note, rows, plot)


def compare_biases(study: Study) -> ExperimentResult:
    models = {
        "learnt first": SVD(biases="first"),
        "learnt jointly": SVD(biases="joint"),
        "none": SVD(biases="none"),
        "biases alone": Baseline(),
    }
    return _compare_models(study, "Joint, separate or no biases", "32 factors.", "biases", models)


def compare_support_scaling(study: Study) -> ExperimentResult:
    plain = SVD(factors=50, epochs=40, biases="first", support_penalty=0.0, **_UNIFORM_RATES)
    note_options = {
        "learning_rate": _NOTE_RATE,
        "decay": _NOTE_DECAY,
        "stop": _build_stopping_rule(),
    }
    joint, full = plain.replace(biases="joint"), SVD(factors=50, epochs=40)
    models = {
        "the note's": plain.replace(epochs=_MAX_EPOCHS, **note_options),
        "40 epochs at a rate that falls to zero": plain,
        "and joint biases": joint,
        "and rates by support": full.replace(support_penalty=0.0),
        "or penalties by support": full.replace(**_UNIFORM_RATES),
        "or both": full,
    }
    return _compare_models(study, "Rates and penalties by support", "50 factors.", "model", models)


def _build_stopping_rule() -> Stopping:
    """Return the note's rule, with a minimum of epochs for the factors to grow from near zero."""
    return Stopping(by="training", patience=1, smoothing=1, min_epochs=20)


def _compare_models(
    study: Study, title: str, note: str, key: str, models: Mapping[str, Model]
) -> ExperimentResult:
    """Compare each model, at its own best penalty, with the first."""
    rows, predictions = [], []
    for name, model in models.items():
        context = TrainingContext(study.seed, study.validation)
        fitted = model.replace(penalty="search").train(study.training, context)
        predictions.append(fitted.predict(study.test.to_pairs()))
        validation_rmse = study.compute_rmse(
            fitted.predict(study.validation.to_pairs()), study.validation.value
        )
        errors = {"validation": validation_rmse, "test": study.compute_rmse(predictions[-1])}
        gain = study.compute_gain(predictions[-1], predictions[0])
        rows.append({key: name, "penalty": context.settled["penalty"], **errors, **gain})
    method = (
        "Each penalty is searched for on the validation set. The gain is over the first row on "
        "the test set, with its paired 95% interval."
    )
    return ExperimentResult(title, f"{note} {method}", rows)
