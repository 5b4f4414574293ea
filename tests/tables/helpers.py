"""Helpers for the tests of tables."""

from cuvee.data.ratings import EPOCH


def get_rows(ratings):
    """Return (user, item, value[, Unix time]) tuples, in the order of the ratings."""
    columns = [
        ratings.users.decode(ratings.user).to_list(),
        ratings.items.decode(ratings.item).to_list(),
        ratings.value.tolist(),
    ]
    if ratings.time is not None:
        columns.append([time + EPOCH for time in ratings.time.tolist()])
    return list(zip(*columns, strict=True))


def get_histories(ratings):
    """Return each user's items in the order of the event log."""
    histories, log = {}, ratings.event_log
    for user, item in zip(
        ratings.users.decode(log.user), ratings.items.decode(log.item), strict=True
    ):
        histories.setdefault(user, []).append(item)
    return histories


def has_note(ratings, text):
    return any(text in note for note in ratings.notes)
