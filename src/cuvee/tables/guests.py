"""Rows without a user: finding placeholder ids, and keeping each guest session as one user."""

import zlib
from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import Ints
from cuvee.data.assemble import assemble_events
from cuvee.data.csr import count_keys
from cuvee.data.events import Events
from cuvee.data.ids import IdMap, strip_zero_fraction
from cuvee.data.ratings import Kind, Ratings
from cuvee.tables.accounting import ReadReport
from cuvee.tables.ambiguity import AmbiguityError
from cuvee.tables.column_names import find_named
from cuvee.tables.id_columns import find_null_ids, match_ids
from cuvee.tables.messages import format_count, quote_values
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import Table

_GUEST_WORDS = ["guest", "Guest", "GUEST", "anonymous", "Anonymous", "unknown", "undefined"]
_GUEST_CANDIDATES = ["0", "-1", "00000000-0000-0000-0000-000000000000", *_GUEST_WORDS]
_MIN_OUTLIER_RATIO = 5


def find_guest_ids(
    table: Table, column: str, users: IdMap, events: Events, options: ReadOptions, is_partial: bool
) -> list[str]:
    """Return the user ids that mean "no user": those given, null tokens, and placeholders like 0.

    Raises:
        AmbiguityError: The only evidence is an id's row count, and its rows would be left out.
    """
    if (given := options.guest_ids) is not None and given.lower() == "none":
        return []
    guest_ids = find_null_ids(users, () if is_partial else _GUEST_WORDS)
    if given is not None:
        guest_ids += map(str.strip, given.split(","))
    elif not is_partial:
        has_sessions = events.session is not None
        guest_ids += _find_shared_ids(table, column, users, events.user, has_sessions, guest_ids)
    return list(dict.fromkeys(guest_ids))


def number_guest_sessions(
    events: Events, users: IdMap, sessions: IdMap | None, guest_ids: list[str], report: ReadReport
) -> Events:
    """Give guests the user index `len(users) + session`, and drop those without a session."""
    if guest_ids:
        report.notes.append(f"Took {quote_values(guest_ids)} as no user (--guest-ids).")
    elif events.user.min(initial=0) >= 0:
        return events
    is_guest = match_ids(users, events.user, guest_ids)
    if sessions is not None and (session := events.session) is not None:
        events = replace(events, user=np.where(is_guest, len(users) + session, events.user))
        is_guest &= match_ids(sessions, session, find_null_ids(sessions))
    return report.drop_events(events, is_guest, "with no user")


def split_guests(
    events: Events, users: IdMap, items: IdMap, sessions: IdMap, kind: Kind, report: ReadReport
) -> tuple[Events, Ratings | None]:
    """Return the events of `users`, and the guests' as `Ratings`, both with stable session keys."""
    events = replace(events, session=_compute_session_keys(sessions)[events.session])
    if not (is_guest := events.user >= len(users)).any():
        return events, None
    guest_sessions, user = np.unique(events.user[is_guest], return_inverse=True)
    rows, count = format_count(len(user), "row"), len(guest_sessions)
    report.notes.append(f"Kept {rows} with no user as {format_count(count, 'guest session')}.")
    guest_events = replace(events.take(is_guest), user=user.astype(np.int32))
    guests = assemble_events(IdMap.from_count(count), items, guest_events, kind)
    return events.take(~is_guest), guests


def _find_shared_ids(
    table: Table, column: str, users: IdMap, indices: Ints, has_sessions: bool, known_ids: list[str]
) -> list[str]:
    """Return the placeholder ids that have several email addresses, or far too many rows."""
    found = zip(_GUEST_CANDIDATES, users.encode(_GUEST_CANDIDATES).tolist(), strict=True)
    candidates = {text: index for text, index in found if index >= 0 and text not in known_ids}
    if not candidates:
        return []
    emails = find_named(table.columns, "email")
    guest_ids = []
    if emails and column not in emails:
        counts = _count_emails(table, column, emails[0], users, list(candidates.values()))
        guest_ids = [text for text, index in candidates.items() if counts.get(index, 0) > 1]

    largest_count = max(np.count_nonzero(indices == index) for index in candidates.values())
    if largest_count * len(users) <= _MIN_OUTLIER_RATIO * np.count_nonzero(indices >= 0) / 2:
        return guest_ids  # No outlier is possible, so counting all users' rows is unnecessary.
    row_counts = count_keys(indices[indices >= 0] if indices.min() < 0 else indices, len(users))
    other_counts = np.delete(row_counts, list(candidates.values()))
    threshold = _MIN_OUTLIER_RATIO * other_counts.max(initial=0)
    for text, index in candidates.items():
        if text not in guest_ids and len(other_counts) >= 5 and row_counts[index] > threshold:
            guest_ids.append(text)
            if not has_sessions:
                raise AmbiguityError(
                    f"user {text} of {table.name} has {row_counts[index]:,} rows and no other "
                    f"has more than {other_counts.max():,}, so it seems to stand for all guests; "
                    f"give --guest-ids {text}, or --guest-ids none to keep it as one user",
                    guest_ids=",".join(guest_ids),
                )
    return guest_ids


def _count_emails(
    table: Table, user_column: str, email_column: str, users: IdMap, user_indices: list[int]
) -> dict[int, int]:
    """Return the number of distinct email addresses of each of `user_indices`."""
    pairs = []
    for batch in table.iter_batches({user_column: pl.String, email_column: pl.String}):
        emails = batch[email_column].cast(pl.String).str.to_lowercase()
        frame = pl.DataFrame({"user": users.encode(batch[user_column]), "email": emails})
        pairs.append(frame.filter(pl.col("user").is_in(user_indices)).drop_nulls().unique())
    return dict(pl.concat(pairs).unique()["user"].value_counts().iter_rows())


def _compute_session_keys(session_ids: IdMap) -> Ints:
    """Return a key for each session that is the same in every file, then one for "no session"."""
    keys = strip_zero_fraction(session_ids.external_ids.cast(pl.String))
    integers = keys.cast(pl.Int64, strict=False)
    if integers.has_nulls():
        integers = integers.fill_null(pl.Series([zlib.crc32(key.encode()) for key in keys]))
    return np.append(integers.to_numpy(), -1).astype(np.int32)
