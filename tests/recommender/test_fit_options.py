"""A fit uses each of its options or rejects it, and never replaces a file that is no model."""

import pytest

import cuvee
from cuvee.blend import Trees
from cuvee.models import EASE
from cuvee.recommender.fit import find_recipe

EVENTS = {"user": [1, 1, 2], "item": [1, 2, 1]}


@pytest.mark.parametrize("setting", [{"blend": Trees()}, {"context": "full"}, {"folds": 3}])
def test_settings_for_rating_models_are_rejected_without_any(setting):
    with pytest.raises(cuvee.CuveeError, match=f"recipe's {next(iter(setting))} applies to"):
        cuvee.fit(EVENTS, cuvee.Recipe([EASE()], **setting))


@pytest.mark.parametrize("recipe", ["kdd2010", cuvee.Recipe(extends="kdd2010")])
def test_kdd2010_rejects_events(recipe):
    with pytest.raises(cuvee.CuveeError, match="kdd2010 predicts ratings"):
        cuvee.fit(EVENTS, recipe)


def test_a_models_name_is_a_recipe():
    assert find_recipe("EASE") == cuvee.Recipe([EASE()])
    with pytest.raises(cuvee.CuveeError, match="did you mean 'best'"):
        find_recipe("Best")


@pytest.mark.parametrize("out_name", ["other.csv", "store.cuvee"])
def test_out_does_not_replace_a_table_or_the_event_store(out_name, cuvee_command, tmp_path):
    content = "user,item\n1,1\n1,2\n2,1\n"
    for name in "events.csv", out_name:
        (tmp_path / name).write_text(content)
    flags = ["--event-store", tmp_path / out_name] if out_name == "store.cuvee" else []
    status, _, stderr = cuvee_command(
        "fit", tmp_path / "events.csv", "--out", tmp_path / out_name, *flags
    )
    assert status and ("would overwrite" if flags else "would replace") in " ".join(stderr.split())
    assert (tmp_path / out_name).read_text() == content
