from decimal import Decimal
from uuid import UUID

import numpy as np
import polars as pl
import pytest

from cuvee.data.ids import IdMap, cast_to_ids


@pytest.mark.parametrize(
    "dtype", [pl.Int8, pl.Int64, pl.Int128, pl.Float32, pl.String, pl.Categorical]
)
@pytest.mark.parametrize("repeat_count", [1, 100])
def test_indices_do_not_depend_on_the_type(dtype, repeat_count):
    column = pl.Series([10, -120, 9, -2, 10, 120] * repeat_count)
    ids, indices = IdMap.factorize(column.cast(pl.String).cast(dtype))
    assert indices.tolist() == [3, 0, 2, 1, 3, 4] * repeat_count
    assert ids.decode(indices).cast(pl.Int64).equals(column)


@pytest.mark.parametrize(
    "values", [[2**64 - 2, 2**64 - 1], [-(2**63), 2**63 - 1], [2**63 - 2, 2**63 - 1]]
)
def test_huge_ids_stay_exact(values):
    ids, indices = IdMap.factorize(pl.Series(values, dtype=pl.Int128))
    assert (ids.external_ids.to_list(), indices.tolist()) == (values, [0, 1])
    assert ids.encode(pl.Series([str(values[1]), "5"] * 50)).tolist() == [1, -1] * 50


@pytest.mark.parametrize("stored_ids", [[7, 8], ["7", "8", "x"]])
@pytest.mark.parametrize("repeat_count", [1, 50])
@pytest.mark.parametrize("extra_count", [0, 120_000])
def test_one_id_in_any_spelling(stored_ids, repeat_count, extra_count):
    ids = IdMap.factorize(pl.Series(stored_ids))[0]
    ids = ids.append_ids(pl.int_range(-extra_count, 0, eager=True).cast(ids.external_ids.dtype))
    for query, expected in [
        ([7, 9, None], [0, -1, -1]),
        (["7", "007", "8.0", None], [0, -1, 1, -1]),
        ([7.0, 7.5, float("nan")], [0, -1, -1]),
        ([Decimal("8.00"), None], [1, -1]),
    ]:
        assert ids.encode(query).tolist() == expected
        assert ids.encode(pl.Series(query * repeat_count)).tolist() == expected * repeat_count
    assert ids.encode([np.float32(8), np.int8(7)]).tolist() == [1, 0]


def test_a_missing_value_is_not_the_id_none():
    ids = IdMap.factorize(pl.Series(["None", "nan"]))[0]
    assert ids.encode([None, float("nan"), "None"]).tolist() == [-1, -1, 0]


def test_appending_keeps_the_indices():
    ids = IdMap.factorize(pl.Series([5, 7]))[0]
    assert ids.append_ids(pl.Series(["7", "1", None])).external_ids.to_list() == [5, 7, 1]
    assert ids.append_ids(pl.Series(["07", "7"])).external_ids.to_list() == ["5", "7", "07"]


NFC, NFD = "caf\u00e9", "cafe\u0301"
A_UUID = UUID("be30bf82-2f50-4ff3-812f-98af2cf0162b")


def assert_encodes(id_map, query, expected):
    """Check the dict path of small queries and the vectorized path of large ones."""
    assert id_map.encode(query).tolist() == expected
    assert id_map.encode(pl.Series(query * 201)).tolist() == expected * 201


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_spellings_of_one_id_are_merged(dtype):
    id_map, indices = IdMap.factorize(
        pl.Series([NFD, "17.0", NFC, "17", "017", "17.00"], dtype=dtype)
    )
    assert id_map.external_ids.to_list() == ["17", "017", NFC]
    assert indices.tolist() == [2, 0, 2, 0, 1, 0]


def test_a_single_spelling_is_kept_and_found_by_the_others():
    id_map = IdMap.factorize(pl.Series([NFD, "17.0"]))[0]
    assert id_map.external_ids.to_list() == ["17.0", NFD]
    assert_encodes(id_map, [NFC, NFD, "17", "17.00", "cafe", None], [1, 1, 0, 0, -1, -1])
    assert id_map.append_ids(pl.Series([NFC, "17"])) is id_map


def test_stored_spellings_of_one_id_stay_distinct():
    assert_encodes(IdMap(pl.Series([NFD, NFC, "7.0", "7"])), [NFD, NFC, "7.0", "7"], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [A_UUID.bytes, b"0123456789abcdef"],
            [str(A_UUID), "30313233-3435-3637-3839-616263646566"],
        ),
        ([b"0123456789abcdef", "é".encode(), None], ["0123456789abcdef", "é", None]),
        ([b"sku", b"\xff\x00", b"\x01", None], ["sku", "ff00", "01", None]),
    ],
)
def test_binary_ids_become_text(values, expected):
    assert cast_to_ids(pl.Series(values)).to_list() == expected


@pytest.mark.parametrize(
    "values", [[A_UUID.bytes, bytes(16)], [b"sku-1", b"7"], [b"\xff", b"\x01"]]
)
def test_binary_ids_stored_as_hexadecimal_are_found(values):
    id_map = IdMap(pl.Series([value.hex() for value in values]))
    assert_encodes(id_map, values, [0, 1])
    assert_encodes(id_map, cast_to_ids(pl.Series(values)).to_list(), [0, 1])


def test_digits_are_not_taken_for_hexadecimal():
    assert_encodes(IdMap(pl.Series(["31", "32"])), ["1"], [-1])
    assert_encodes(IdMap(pl.Series(["3132", "1000"])), ["12"], [-1])


@pytest.mark.parametrize(
    ("stored", "new", "expected"),
    [
        ([2**64 - 1], ["5.0"], [2**64 - 1, 5]),
        ([5], [str(2**63)], [5, 2**63]),
        ([-1], [str(2**63)], ["-1", str(2**63)]),
    ],
)
def test_appending_keeps_large_integers_exact(stored, new, expected):
    id_map = IdMap.factorize(pl.Series(stored, dtype=pl.Int128))[0]
    assert id_map.append_ids(pl.Series(new)).external_ids.to_list() == expected


@pytest.mark.parametrize("query", [[7, -3, 8, 99, -9], ["7", "007", 7.0, None, 2**63], []])
def test_large_integer_map_agrees_with_the_dict(query, monkeypatch):
    id_map = IdMap(pl.Series([12, 7, -3, 40]))
    expected = id_map.encode(query).tolist()
    monkeypatch.setattr("cuvee.data.ids._MAX_DICT_SIZE", 0)
    assert id_map.encode(query).tolist() == expected
