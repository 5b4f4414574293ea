"""Hyperparameter search. Importing this package imports Optuna."""

from cuvee.tuning.api import tune as tune
from cuvee.tuning.result import TuningResult as TuningResult
