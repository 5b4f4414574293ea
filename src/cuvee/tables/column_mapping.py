"""Mapping a table's columns to roles: user, item, rating, time and so on."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from cuvee.errors import CuveeError
from cuvee.tables.ambiguity import AmbiguityError
from cuvee.tables.column_names import (
    EXPORT_LAYOUTS,
    find_named,
    get_role,
    is_named,
    normalize_column_name,
    rank_roles,
)
from cuvee.tables.messages import quote_value, quote_values
from cuvee.tables.number_parsing import is_numeric_column
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import Table
from cuvee.tables.time_parsing import detect_time_unit, is_date_column, is_time_column
from cuvee.tables.value_checks import (
    MIN_EVIDENCE_ROWS,
    could_be_ids,
    holds_event_types,
    is_line_number,
)

_PRIMARY_ROLES = ("user", "item", "rating", "count", "event", "time")
ROLES = (*_PRIMARY_ROLES, "order", "session", "status", "cancellation")

type ColumnMapping = dict[str, str]
"""The column name of each role that has a column."""


def apply_export_layout(table: Table, options: ReadOptions) -> ReadOptions:
    """Return `options` with the defaults of the first known export that `table` matches."""
    columns = {normalize_column_name(column): column for column in table.columns}
    given = set(map(normalize_column_name, options.get_given_columns()))
    for signature, defaults in EXPORT_LAYOUTS.values():
        if signature <= columns.keys():
            values = {
                name: columns.get(value, value)
                for name, value in defaults.items()
                if getattr(options, name) is None and value not in given
            }
            return replace(options, **values)  # type: ignore[arg-type]
    return options


def map_columns(
    table: Table, options: ReadOptions, roles: Sequence[str] = ROLES, user_optional: bool = False
) -> ColumnMapping:
    """Map `roles` to columns by `options`, then by names or positions, checked against values.

    A time column that holds only ranks gets the role "order".

    Raises:
        AmbiguityError: The column of a role cannot be determined.
    """
    options = apply_export_layout(table, options)
    given = [role for role in roles if getattr(options, f"{role}_col", None) is not None]
    mapping = resolve_given_columns(table, options, given)
    if len(set(mapping.values())) < len(mapping):
        raise CuveeError(f"one column cannot have two roles: {format_mapping(mapping)}")
    if {"rating", "count"} <= mapping.keys():
        raise CuveeError("give --rating-col or --count-col, not both")
    closed = {*given, *(("rating", "count") if mapping.keys() & {"rating", "count"} else ())}
    open_roles = [r for r in roles if ("status" if r == "cancellation" else r) not in closed]

    required = [role for role in ("user", "item")[user_optional:] if role in roles]
    if table.has_header:
        _map_by_name(table, options, mapping, open_roles, required)
    else:
        _map_by_position(table, mapping, open_roles, user_optional)
    if missing := [role for role in required if role not in mapping]:
        raise _build_missing_ids_error(table, mapping, missing)
    _resolve_value_roles(table, options, mapping)
    if "time" in mapping and _holds_ranks(table.sample[mapping["time"]]):
        column = mapping.pop("time")
        if "time" in given and "order" in mapping:
            raise CuveeError(f"--time-col {quote_value(column)} holds ranks; use --order-col")
        mapping.setdefault("order", column)
    return mapping


def resolve_given_columns(table: Table, options: ReadOptions, roles: list[str]) -> ColumnMapping:
    """Return the columns that `options` name for `roles`. The name `none` is no column."""
    given = {role: name for role in roles if (name := getattr(options, f"{role}_col")) is not None}
    return {
        role: resolve_column(table, name, role)
        for role, name in given.items()
        if name.lower() != "none" or name in table.columns
    }


def resolve_column(table: Table, name: str, role: str) -> str:
    """Return the column with this name, in any case and spacing, or at this position from 1."""
    if name in table.columns:
        return name
    normalized = normalize_column_name(name) or None
    matches = [column for column in table.columns if normalize_column_name(column) == normalized]
    if len(matches) == 1:
        return matches[0]
    if name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    raise CuveeError(
        f"{table.name} has no column {quote_value(name)} for --{role}-col; "
        f"it has {quote_values(table.columns)}"
    )


def format_mapping(mapping: ColumnMapping) -> str:
    return ", ".join(f"{quote_value(mapping[role])} as {role}" for role in ROLES if role in mapping)


def _map_by_name(
    table: Table,
    options: ReadOptions,
    mapping: ColumnMapping,
    open_roles: list[str],
    required: list[str],
) -> None:
    for role in open_roles:
        if columns := _find_best_named_columns(table, role, mapping):
            if len(columns) > 1 and role in _PRIMARY_ROLES:
                raise AmbiguityError(
                    f"{table.name} has several columns that may hold the {role}s: "
                    f"{describe_columns(table, columns)}; choose one with --{role}-col",
                    **{f"{role}_col": columns[0]},
                )
            mapping[role] = columns[0]

    unknown = [c for c in table.columns if c not in mapping.values() and not get_role(c)]
    missing = [role for role in required if role not in mapping]
    sample = table.sample
    # The only remaining column, unless it is the index that a data frame was saved with.
    if (
        len(missing) == len(unknown) == 1
        and len(table.columns) <= 4
        and missing[0] in open_roles
        and not is_named(unknown[0], "index")
        and could_be_ids(sample[unknown[0]])
    ):
        mapping[missing.pop()] = unknown.pop()
    if missing:
        return

    if "time" in open_roles and "time" not in mapping:
        times = find_named(unknown, "possible time")
        if len(times) == 1 and is_time_column(sample[times[0]]):
            mapping["time"] = times[0]
    has_values = mapping.keys() & {"rating", "count", "event"}
    if not has_values and {"rating", "count"} <= set(open_roles) and options.kind != "events":
        numeric = [c for c in unknown if c not in mapping.values() and not is_named(c, "non-value")]
        numeric = [column for column in numeric if is_numeric_column(sample[column], 0.5)]
        if len(numeric) == 1 and options.kind == "ratings":
            mapping["rating"] = numeric[0]
        elif numeric:
            raise AmbiguityError(
                f"cannot tell what the numbers in {describe_columns(table, numeric)} of "
                f"{table.name} are; give --rating-col or --count-col, or skip them with "
                "--kind events",
                **({"rating_col": numeric[0]} if len(numeric) == 1 else {"kind": "events"}),
            )


def _find_best_named_columns(table: Table, role: str, mapping: ColumnMapping) -> list[str]:
    """Return the unmapped columns with the most specific name whose values also fit `role`."""
    columns = [c for c in table.columns if role in rank_roles(c) and c not in mapping.values()]
    sample = table.sample

    def fits_role(values: pl.Series) -> bool:
        others = [sample[column] for column in columns if column != values.name]
        if role in ("user", "item"):
            is_empty = not values.count() and any(other.count() for other in others)
            if is_empty or values.dtype.is_nested() or is_date_column(values):
                return False
            return role == "user" or "user" not in mapping or not is_line_number(values, others)
        if role == "session":
            return not values.dtype.is_nested() and 2 * values.count() >= len(values)
        return role != "order" or not values.count() or is_numeric_column(values, 0.5)

    for rank in sorted({rank_roles(column)[role] for column in columns}):
        if best := [c for c in columns if rank_roles(c)[role] == rank and fits_role(sample[c])]:
            # A name that occurs twice in the header has its position appended.
            repeats = [c for n, c in enumerate(table.columns, 1) if c == f"{best[0]}_{n}"]
            return best + repeats
    return []


def _map_by_position(
    table: Table, mapping: ColumnMapping, open_roles: list[str], user_optional: bool
) -> None:
    """Without a header: user, item, and then a value, an event type and a time in any order."""
    columns = [column for column in table.columns if column not in mapping.values()]
    id_roles, sample = [role for role in ("user", "item") if role in open_roles], table.sample
    if user_optional and id_roles[:1] == ["user"] and len(table.columns) <= 3:
        ends_with_time = len(columns) > 1 and is_time_column(sample[columns[-1]])
        id_roles = id_roles if len(columns) - ends_with_time > 2 else id_roles[1:]
    id_columns, columns = columns[: len(id_roles)], columns[len(id_roles) :]
    is_query = table.is_typed and "rating" not in open_roles and not mapping
    is_trusted = is_query or (table.is_typed and len(sample) < MIN_EVIDENCE_ROWS)
    has_ids = is_trusted or all(could_be_ids(sample[column]) for column in id_columns)
    if (id_roles and len(columns) > 2) or not has_ids:
        return
    mapping.update(zip(id_roles, id_columns, strict=False))

    event_columns = [column for column in columns if holds_event_types(sample[column])]
    if "event" in open_roles and event_columns:
        columns.remove(mapping.setdefault("event", event_columns[0]))
    if "time" in open_roles:
        # After a value, or in a (user, item, time) query, the last column can only be a time.
        is_timed_query = is_query and len(table.columns) == 3
        times = columns if is_timed_query else [c for c in columns if is_time_column(sample[c])]
        if len(times) == 1 or (len(columns) == 2 and "rating" in open_roles):
            columns.remove(mapping.setdefault("time", (times or columns)[-1]))
    if "rating" in open_roles and columns:
        values = sample[columns[0]]
        is_text = values.dtype == pl.String and values.count() > 0
        if len(columns) > 1 or (is_text and not is_numeric_column(values, 0.5)):
            raise AmbiguityError(
                f"{table.name} has no header, so {describe_columns(table, columns)} may hold "
                "ratings, event types or neither; give --rating-col, --event-col and --time-col "
                "as positions, or as none",
                rating_col="none",
            )
        mapping["rating"] = columns[0]


def _resolve_value_roles(table: Table, options: ReadOptions, mapping: ColumnMapping) -> None:
    """Keep either the roles of ratings or those of events."""
    if "rating" in mapping and "count" in mapping:
        del mapping["rating" if options.kind == "events" else "count"]
    if "rating" not in mapping or options.kind == "events":
        return
    if "event" in mapping and not (options.rating_col or options.kind):
        if options.event_col or options.event_weights:
            del mapping["rating"]
            return
        if rank_roles(mapping["rating"]).get("rating", 3) == 3:
            raise AmbiguityError(
                f"{table.name} has event types, so {describe_columns(table, [mapping['rating']])} "
                "may hold ratings, counts or neither; give --rating-col (or none) or --count-col",
                count_col=mapping["rating"],
            )
    for role in ("event", "status", "cancellation"):
        if not getattr(options, f"{role}_col", None):
            mapping.pop(role, None)


def _holds_ranks(values: pl.Series) -> bool:
    if not is_numeric_column(values):
        return False
    numbers = values.cast(pl.Float64, strict=False).fill_nan(None)
    return detect_time_unit(numbers, values.name) == "ranks"


def _build_missing_ids_error(
    table: Table, mapping: ColumnMapping, missing: list[str]
) -> CuveeError:
    sample = table.sample
    lines = sample.to_series() if len(table.columns) == 1 and not table.is_typed else None
    if lines is not None and lines.str.contains(r"^[\w-]+([\s,;]+[\w-]+){2,}$").any():
        return AmbiguityError(
            f"the lines of {table.name} differ in length; if each holds a user followed by that "
            "user's items, give --adjacency",
            adjacency=True,
        )
    unused = [column for column in table.columns[:100] if column not in mapping.values()]
    candidates = [c for c in unused if not get_role(c) and sample[c].count()]
    candidates = [column for column in candidates if could_be_ids(sample[column])]
    if missing == ["user"]:
        candidates = [c for c in candidates if not is_numeric_column(sample[c])] or candidates
        candidates = [mapping["session"]] if "session" in mapping else candidates
    suggestion = {
        f"{role}_col": column if table.has_header else str(table.columns.index(column) + 1)
        for role, column in zip(missing, candidates, strict=False)
    }
    flags = " and ".join(f"--{role}-col" for role in missing)
    if any(sample[column].dtype.is_nested() for column in unused):
        flags, suggestion = f"{flags}, or flatten the nested columns with --query", {}
    return AmbiguityError(
        f"cannot tell which column of {table.name} holds the {'s and the '.join(missing)}s: "
        f"it has {describe_columns(table, table.columns)}; give {flags}",
        **(suggestion if len(suggestion) == len(missing) else {}),
    )


def describe_columns(table: Table, columns: Sequence[str]) -> str:
    """Return the names of `columns`, each with sample values."""
    sample = table.sample
    descriptions = []
    for column in columns[:12]:
        values = list(dict.fromkeys(map(str, sample[column].drop_nulls().head(100).to_list())))
        descriptions.append(f"{quote_value(column)} ({quote_values(values[:2]) or 'empty'})")
    return ", ".join(descriptions) + (f" and {len(columns) - 12:,} more" * (len(columns) > 12))
