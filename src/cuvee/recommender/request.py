"""The arguments of `recommend` and `similar`, validated and translated to item indices."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from cuvee.arrays import Ints, Mask
from cuvee.config import format_suggestion
from cuvee.data.catalogue import Catalogue
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import IdMap
from cuvee.errors import CuveeError
from cuvee.limits import MAX_K
from cuvee.ranking.rules import CompiledRules
from cuvee.tables import is_table_source
from cuvee.tables.id_lists import IdRole, ItemFilter, read_ids, read_item_filter
from cuvee.tables.interactions import ANONYMOUS_USER

_NO_RULES = CompiledRules(None, None)
_OPTION_NAMES = ["users", "only", "exclude", "repeats", "rules", "offset", "threads"]
_FILE_NAME = re.compile(r"(?!https?:).*\.(csv|tsv|txt|parquet|xlsx?|jsonl?)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class ItemsByUser:
    """A filter table with a user column. It does not concern the users that it does not name."""

    users: IdMap
    items: CSRPattern
    """A row for each of `users`."""


@dataclass(frozen=True)
class ListRequest:
    """What each returned list may hold, and for whom lists are requested."""

    k: int
    offset: int = 0
    repeats: bool = False
    excluded_mask: Mask | None = None
    """True for the items that `only`, `exclude` or the rules remove from every list."""
    rules: CompiledRules = _NO_RULES
    allowed_by_user: ItemsByUser | None = None
    excluded_by_user: ItemsByUser | None = None
    users: pl.Series | None = None
    """External ids; None is every user."""

    @property
    def depth(self) -> int:
        """The length of the list whose last `k` items are requested."""
        return self.offset + self.k


def build_request(
    catalogue: IdMap | Catalogue,
    k: int,
    *,
    users: Any = None,
    only: Any = None,
    exclude: Any = None,
    repeats: bool = False,
    rules: CompiledRules = _NO_RULES,
    offset: int = 0,
    read_options: Mapping[str, Any] = {},
) -> ListRequest:
    """Return the request for the arguments of `Recommender.recommend`. Unknown items are ignored.

    `read_options` apply to those of `users`, `only` and `exclude` that are tables.

    Raises:
        CuveeError: An argument is invalid, `read_options` apply to nothing, or a file for `only`
            has no known item.
    """
    k = validate_k(k)
    if not isinstance(offset, Integral) or not 0 <= offset <= MAX_K - k:
        raise CuveeError(f"offset must be an integer from 0 to {MAX_K:,} - k; got {offset!r}")
    if read_options and not any(map(is_id_table, (users, only, exclude))):
        name = next(iter(read_options))
        suggestion = format_suggestion(name, _OPTION_NAMES)
        raise CuveeError(
            f"unexpected option {name!r}"
            + (suggestion or ": no argument is a table or a Path that read options could apply to")
        )

    excluded_mask, filters_by_user = rules.excluded_mask, {}
    for name, source in ("only", only), ("exclude", exclude):
        if source is None:
            continue
        item_filter, items = _read_filter(catalogue, source, name == "only", read_options)
        if item_filter.users is not None:
            filters_by_user[name] = _group_by_user(item_filter, items, len(catalogue))
            continue
        mask = np.full(len(catalogue), name == "only")
        mask[items[items >= 0]] = name == "exclude"
        excluded_mask = mask if excluded_mask is None else mask | excluded_mask
    return ListRequest(
        k,
        int(offset),
        repeats,
        excluded_mask,
        rules,
        allowed_by_user=filters_by_user.get("only"),
        excluded_by_user=filters_by_user.get("exclude"),
        users=None if users is None else read_external_ids(users, of="user", **read_options),
    )


def is_id_table(source: Any) -> bool:
    """Whether `source` is a table, a dict of columns included, and not an id or a collection."""
    if isinstance(source, Mapping):
        return not all(isinstance(value, str | Real) for value in source.values())
    return is_table_source(source)


def read_external_ids(source: Any, *, of: IdRole = "item", **read_options: Any) -> pl.Series:
    """Return the ids of `source`: one id, a collection, a table or the `Path` of a file.

    `of` and `read_options` are those of `tables.read_ids`.
    """
    if is_id_table(source):
        return read_ids(source, of=of, **read_options)
    if isinstance(source, pl.Series):
        return source
    if source is None or isinstance(source, str) or not isinstance(source, Iterable):
        source = [] if source is None else [source]
    ids = list(source)
    if invalid := [value for value in ids if not isinstance(value, str | Real)]:
        raise CuveeError(f"an id is text or a number, not {invalid[0]!r}")
    if any(value != value for value in ids):
        raise CuveeError("an id is text or a number, not NaN")
    ids = [value if isinstance(value, str) or value % 1 else int(value) for value in ids]
    if all(isinstance(value, int) and abs(value) < 2**63 for value in ids):
        return pl.Series(ids, dtype=pl.Int64)
    return pl.Series([str(value) for value in ids], dtype=pl.String)


def is_nameless(users: IdMap) -> bool:
    """Whether `users` are those of a history that names no user."""
    return len(users) == 1 and users.external_ids[0] == ANONYMOUS_USER


def reject_file_name(unknown_id: Any, argument: str) -> None:
    """Raise CuveeError if an id that the model does not know looks like the name of a table.

    A `str` is never opened, because an id may come from a web request.
    """
    if isinstance(unknown_id, str) and _FILE_NAME.fullmatch(unknown_id):
        raise CuveeError(
            f"{argument}={unknown_id!r} is no id that the model knows; "
            f"to read that file, pass pathlib.Path({unknown_id!r})"
        )


def get_known_index(ids: IdMap | Catalogue, external_id: Any, role: str) -> int:
    """Return the index of one user or item.

    Raises:
        CuveeError: `external_id` is not a scalar, or is unknown.
    """
    if not isinstance(external_id, str | Real):
        raise CuveeError(f"{role} must be one id, as text or a number; got {external_id!r}")
    if (index := int(ids.encode([external_id])[0])) < 0:
        raise CuveeError(f"the model does not know the {role} {external_id!r}")
    return index


def validate_k(k: int) -> int:
    """Return the list length `k` as an int, or raise CuveeError if it is out of range."""
    if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
        raise CuveeError(f"k must be an integer from 1 to {MAX_K:,}; got {k!r}")
    return int(k)


def _read_filter(
    catalogue: IdMap | Catalogue, source: Any, is_allow_list: bool, read_options: Mapping[str, Any]
) -> tuple[ItemFilter, Ints]:
    if is_id_table(source):
        item_filter = read_item_filter(source, in_stock=is_allow_list, **read_options)
    else:
        item_filter = ItemFilter(read_external_ids(source))
    items = catalogue.encode(item_filter.items)
    if len(items) == 1 and items[0] < 0:
        reject_file_name(source, "only" if is_allow_list else "exclude")
    is_file = is_table_source(source) and not hasattr(source, "columns")
    if is_allow_list and is_file and len(items) and items.max() < 0:
        # Most likely the wrong file or column, and every list would be empty.
        raise CuveeError(
            f"the model knows none of the items in `only`, such as {item_filter.items[0]!r}"
        )
    return item_filter, items


def _group_by_user(item_filter: ItemFilter, items: Ints, item_count: int) -> ItemsByUser:
    assert item_filter.users is not None and item_filter.listed_users is not None
    users = IdMap.factorize(item_filter.listed_users)[0]
    coordinates = users.encode(item_filter.users)[items >= 0], items[items >= 0]
    ones = np.ones(len(coordinates[0]), np.float32)
    matrix = csr_array((ones, coordinates), (len(users), item_count))
    offsets, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
    return ItemsByUser(users, CSRPattern(offsets, indices, item_count))
