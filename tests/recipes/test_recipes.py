import pytest

from cuvee import CuveeError, Recipe
from cuvee.blend import Bagged, NeuralNet, Trees
from cuvee.ensemble.graph import ModelGraph
from cuvee.limits import MAX_MEMBERS
from cuvee.models import RBM, SVD, GlobalEffects, ItemKNN
from cuvee.recipes.rating_presets import PRESETS
from cuvee.recipes.toml import from_toml, read_recipe, to_toml
from tests.synthetic import make_ratings


def test_chains_share_common_prefixes():
    effects = GlobalEffects()
    recipe = Recipe([effects >> ItemKNN(), effects >> RBM() >> ItemKNN(), SVD(), SVD(factors=8)])
    graph = ModelGraph.from_members(recipe.members)
    assert list(recipe.members)[1:] == ["GlobalEffects >> RBM >> ItemKNN", "SVD", "SVD 2"]
    assert graph.parents == (-1, 0, 0, 2, -1, -1)
    assert graph.to_members() == recipe.members


@pytest.mark.parametrize("name", PRESETS)
def test_presets_round_trip_through_toml(name):
    recipe = PRESETS[name](make_ratings())
    assert from_toml(to_toml(recipe)) == recipe


@pytest.mark.parametrize("blend", [Bagged(NeuralNet(hidden=(4, 2))), Trees(depth=None)])
def test_intermediate_stages_quoted_names_and_none_round_trip_through_toml(blend):
    members = {'a "b".c': GlobalEffects() >> RBM() >> ItemKNN(neighbours=5), "RBM": SVD()}
    recipe = Recipe(members, blend=blend, holdout="random")
    assert from_toml(to_toml(recipe)) == recipe


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[members.a]\ntype='SVD'\nfactor=3", "'a'.*no setting 'factor'; did you mean 'factors'"),
        ("[members.a]\ntype='SVD'\nfactors=0", "factors = 0"),
        ("[members.a]\ntype='SDV'", "unknown type 'SDV'"),
        ("[members.a]\ntype='Ridge'", "unknown type 'Ridge'"),
        ("[members.a]\ntype='Model'", "unknown type 'Model'"),
        ("[members.a]\nfactors=3", "'type' is missing"),
        ("[members.a]\ntype='SVD'\nafter='b'", "unknown 'b'"),
        ("[[members]]\ntype='SVD'", r"\[members.svd\]"),
        ("holdot='random'", "no setting 'holdot'"),
        ("[blend]\ntype='SVD'", "blend"),
        ("[members", "not valid TOML"),
    ],
)
def test_invalid_recipe_file_is_rejected_with_its_cause(text, cause, tmp_path):
    (tmp_path / "r.toml").write_text(text, "utf-8-sig")
    with pytest.raises(CuveeError, match=f"r.toml: .*{cause}"):
        read_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize("members", [SVD(), [SVD], ["SVD"], [SVD()] * (MAX_MEMBERS + 1)])
def test_invalid_members_are_rejected(members):
    with pytest.raises(CuveeError, match="members"):
        Recipe(members)
