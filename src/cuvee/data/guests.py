"""Sessions without a user, as additional users for training."""

from dataclasses import replace

import numpy as np

from cuvee.data.assemble import assemble_events
from cuvee.data.events import Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Ratings


def append_guests(data: Ratings) -> Ratings:
    """Return `data` with its guest sessions as users after the others, and with numbered users."""
    if data.guests is None:
        return data
    guest_events = data.guests.to_events()
    guest_events = replace(guest_events, user=guest_events.user + np.int32(len(data.users)))
    users = IdMap.from_count(len(data.users) + len(data.guests.users))
    events = Events.concatenate([data.to_events(), guest_events])
    original_users = np.arange(len(users), dtype=np.int32)
    original_users[len(data.users) :] = -1
    return replace(
        assemble_events(users, data.items, events, data.kind),
        hidden=None if data.hidden is None else data.hidden.select_rows(original_users)[0],
        user_attributes=data.user_attributes and data.user_attributes.select_rows(original_users),
        item_attributes=data.item_attributes,
    )
