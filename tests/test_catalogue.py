"""Item lookup by title."""

import numpy as np
import polars as pl
import pytest

from cuvee import CuveeError
from cuvee.data.catalogue import Catalogue
from cuvee.data.ids import IdMap

TITLES = [
    "Alien (1979)",
    "Amélie (Fabuleux destin d'Amélie Poulain, Le) (2001)",
    "Matrix, The (1999)",
    "Emma (1996)",
    "Emma (2009)",
    "300 (2007)",
    None,
    "MUG",
    "MUG (BLUE)",
    "(untitled)",
]
FILMS = Catalogue(IdMap.from_count(len(TITLES)), pl.Series(TITLES))
EXPECTED_INDICES = {
    "Alien (1979)": 0,
    " alien ": 0,
    "Alien (1986)": -1,
    "Amelie": 1,
    "amélie (2001)": 1,
    "The Matrix": 2,
    "Matrix, The": 2,
    "the  matrix (1999)": 2,
    "Emma (2009)": 4,
    "300 (2007)": 5,
    "300": -1,
    "6": 6,
    "mug": 7,
    "Mug (blue)": 8,
    "Ali": -1,
    "": -1,
}


@pytest.mark.parametrize("container", [list, pl.Series])
def test_title_variants_resolve_to_indices(container):
    assert (
        FILMS.encode(container([*EXPECTED_INDICES] * 5)).tolist()
        == [*EXPECTED_INDICES.values()] * 5
    )
    assert FILMS.encode(container(["Ali"])).tolist() == [-1]
    assert FILMS.encode(container([300, 2])).tolist() == [-1, 2]


def test_an_ambiguous_title_raises_with_its_items():
    with pytest.raises(CuveeError, match=r"'Emma' names 2 items.*\(id 3\).*\(id 4\)"):
        FILMS.encode(["Alien", "Emma"])


def test_an_id_takes_precedence_over_a_title():
    assert Catalogue(IdMap(pl.Series(["a", "b"])), pl.Series(["b", "c"])).encode(
        ["b"]
    ).tolist() == [1]


def test_a_year_suffix_matches_titles_without_one():
    titles = pl.Series(["Emma", "Emma", "Alien", "300"])
    years = np.array([1996, 2009, np.nan, 2007], np.float32)
    catalogue = Catalogue(IdMap.from_count(4), titles, years)
    keys = ["Emma (2009)", "Emma (2020)", "Alien (1979)", "300 (2007)", "2 (2007)"]
    assert catalogue.encode(keys).tolist() == [1, -1, 2, 3, -1]
    assert Catalogue(IdMap(titles.tail(2)), None).encode(keys).tolist() == [-1, -1, 0, -1, -1]
