from dataclasses import replace

import pytest

from cuvee import CuveeError, models
from cuvee.models.time_options import check_time_options
from tests.synthetic import make_ratings

TIMED = make_ratings(users=40, items=20)
UNTIMED = replace(TIMED, time=None)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.SVD() >> models.UserKNN(decay_days=5), "UserKNN: decay_days=5.0"),
        (models.EASE(baskets=True), "EASE: baskets=True"),
        (models.EventKNN(trend=3), "EventKNN: trend=3.0"),
        (models.Popularity(half_life=7), "Popularity: half_life=7.0"),
        (models.Transitions(gap_days=1), "Transitions: gap_days=1.0"),
    ],
)
def test_time_option_is_rejected_only_without_times(model, message):
    check_time_options([model], TIMED)
    check_time_options([type(stage)() for stage in model.stages], UNTIMED)
    with pytest.raises(CuveeError, match=f"{message} needs times"):
        check_time_options([model], UNTIMED)
