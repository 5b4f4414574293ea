"""Invalid `after` references in a recipe file."""

import pytest

from cuvee import CuveeError
from cuvee.limits import MAX_MEMBERS
from cuvee.recipes.toml import from_toml


def format_chain(parent_by_name):
    return "".join(
        f"[members.{name}]\ntype = 'SVD'\nafter = '{parent}'\n"
        for name, parent in parent_by_name.items()
    )


@pytest.mark.parametrize(
    ("parent_by_name", "cycle"),
    [({"a": "a"}, "a -> a"), ({"tail": "a", "a": "b", "b": "a"}, "a -> b -> a")],
)
def test_cycle_is_rejected_with_its_stages(parent_by_name, cycle):
    with pytest.raises(CuveeError, match=f"cyclic 'after' reference in recipe: {cycle}$"):
        from_toml(format_chain(parent_by_name))


def test_overlong_chain_is_rejected_with_the_limit():
    parent_by_name = {f"s{index}": f"s{index + 1}" for index in range(MAX_MEMBERS + 1)}
    with pytest.raises(CuveeError, match=f"'s0' exceeds {MAX_MEMBERS} stages"):
        from_toml(format_chain(parent_by_name))
