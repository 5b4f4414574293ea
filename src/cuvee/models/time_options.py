"""Hyperparameters that have no effect on data without times, which a fit therefore rejects."""

from collections.abc import Iterable
from dataclasses import dataclass

from cuvee.data.ratings import Ratings
from cuvee.errors import CuveeError
from cuvee.models.base import Model


@dataclass(frozen=True)
class NeedsTimes:
    """Marks a hyperparameter that is off by default: `Annotated[bool, NeedsTimes()]`."""


def get_time_options(model: Model) -> list[str]:
    """Return the names of the hyperparameters of `model` that are marked `NeedsTimes`."""
    fields = type(model).model_fields
    return [name for name, field in fields.items() if NeedsTimes() in field.metadata]


def check_time_options(models: Iterable[Model], data: Ratings) -> None:
    """Raise `CuveeError` if `data` has no times and a stage of `models` has such an option on."""
    if data.time is not None:
        return
    for stage in (stage for model in models for stage in model.stages):
        for name in get_time_options(stage):
            if value := getattr(stage, name):
                raise CuveeError(
                    f"{type(stage).__name__}: {name}={value!r} needs times, and the data has none; "
                    f"remove {name}, or name the column of times (--time-col)"
                )
