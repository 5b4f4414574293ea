"""Falling back to ridge regression unless a blender beats it on held-out rows."""

from cuvee.arrays import Floats
from cuvee.blend.base import Blender, FittedBlender, Inputs
from cuvee.blend.mixture import BlendMixture
from cuvee.blend.ridge import Ridge
from cuvee.blend.validation import validate_blender
from cuvee.metrics.rating import compute_paired_gain

_MIN_ROWS = 100
"""Fewer rows cannot show that one blender is better than another."""


def train_with_ridge_fallback(
    blender: Blender, inputs: Inputs, target: Floats, seed: int
) -> FittedBlender:
    """Train `blender`, but return ridge regression, with a note, if validation does not favor it.

    The held-out rows also selected the blender's hyperparameters, which biases its RMSE downward,
    so the 95% interval of its gain must exclude zero.
    """
    if isinstance(blender, Ridge):
        return blender.train(inputs, target, seed)
    linear, linear_predictions = Ridge().fit(inputs, target, seed)
    name = type(blender).__name__
    if len(inputs) < _MIN_ROWS:
        note = f"{len(inputs)} rows are too few to test {name}, so the linear blend is used."
        return BlendMixture.from_equal_weights([linear], linear.scores, [note])

    fitted, predictions = validate_blender(blender, inputs, target, seed)
    gain, margin = compute_paired_gain(predictions, linear_predictions, target)
    nonlinear_scores = [score for score in fitted.scores if score.blender != repr(Ridge())]
    if gain > margin:
        ridge_scores = linear.scores if len(nonlinear_scores) == len(fitted.scores) else ()
        return BlendMixture.from_equal_weights(
            [fitted], [*ridge_scores, *fitted.scores], fitted.notes
        )
    note = (
        f"{name} was not clearly better than the linear blend on held-out rows "
        f"(a gain of {gain:.4f} ± {margin:.4f} in RMSE), so the linear blend is used."
    )
    return BlendMixture.from_equal_weights([linear], [*nonlinear_scores, *linear.scores], [note])
