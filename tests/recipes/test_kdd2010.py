from dataclasses import replace
from unittest.mock import MagicMock

import cuvee
from cuvee.blend import Ridge
from cuvee.ensemble.graph import ModelGraph
from cuvee.metrics.rating import rmse
from cuvee.models import GlobalEffects
from cuvee.models.time_options import check_time_options
from cuvee.recipes.rating_presets import PRESETS
from tests.synthetic import make_ratings, split

build_recipe = PRESETS["kdd2010"]


def test_has_the_papers_predictors_and_ranks_at_the_papers_size():
    members = build_recipe(MagicMock(**{"__len__.return_value": 100_000_000})).members
    assert len(members) == 18
    assert [members[f"SVD-{n}"].factors for n in (1, 2, 3, 4)] == [300, 20, 1000, 150]
    assert [members[f"AFM-{n}"].stages[-1].factors for n in (1, 2, 3, 4)] == [200, 2000, 40, 900]
    chain = [members[name].stages[-1] for name in ("GE-2", "KNN-4", "GE-3", "AFM-2", "GE-4")]
    assert members["GE-4"].stages == tuple(chain)
    assert (
        len(ModelGraph.from_members(members).models) == 20
    )  # Two stages of KNN-2's chain are no predictors.


def test_uses_no_time_option_on_data_without_times():
    data = make_ratings()
    assert build_recipe(data).members["GE-4"].stages[-1].time_aware
    untimed = replace(data, time=None)
    check_time_options(build_recipe(untimed).members.values(), untimed)


def test_linear_blend_of_the_predictors_beats_global_effects():
    train, test = split(make_ratings())
    pairs = {"user": test.user, "item": test.item}
    blend = cuvee.fit(train, build_recipe(train).replace(blend=Ridge(), folds=1))
    errors = [
        rmse(model.predict(pairs), test.value) for model in (blend, GlobalEffects().fit(train))
    ]
    assert errors[0] < 0.9 * errors[1]
