"""A model together with everything that has changed since it was built."""

from cuvee.data.metadata import require_histories
from cuvee.errors import CuveeError
from cuvee.event_store import EventStore
from cuvee.ranking.rules import BusinessRules, load_rules
from cuvee.recommender.model import Recommender
from cuvee.serve.live_items import LiveItems, merge_rules
from cuvee.serve.live_users import LiveUsers
from cuvee.serve.watcher import Loaded


class LiveState:
    """One thread calls `apply_changes`, while any thread may read `users` and `items`.

    Args:
        loaded: The model.
        store_id: Selects the model's cursor: earlier events and erasures are in the model.
    """

    def __init__(self, loaded: Loaded[Recommender], store_id: str | None) -> None:
        self.loaded, self.model = loaded, loaded.value
        self.data = require_histories(self.model.ratings)
        update_state = self.model.update_state
        cursor = update_state.event_cursors.get(store_id or "", 0) if update_state else 0
        self.users = LiveUsers(self.data, cursor)
        self.items = LiveItems(self.model, is_usable=False)
        self.stored_rules: dict | None = None
        self.rules_problem: str | None = None
        """Why `items` has an older version of the rules, or none."""
        self._item_cursor = self._rules_cursor = 0
        self._applied_rules: tuple | None = None

    def apply_changes(self, store: EventStore | None, file_rules: BusinessRules | None) -> None:
        """Catch up with `store` and with the rules file, or raise `EventStoreError`."""
        if store is not None:
            head = store.read_head()
            self.users.apply_changes(store, head)
            if head.rules_sequence > self._rules_cursor:
                self.stored_rules, self._rules_cursor = store.read_rules(), head.rules_sequence
            if head.item_sequence > self._item_cursor:
                self._update_attributes(store.read_items(self._item_cursor))
                self._item_cursor = head.item_sequence
        if (sources := (file_rules, self.stored_rules)) != self._applied_rules:
            self._applied_rules = sources
            try:
                rules = merge_rules(file_rules, load_rules(self.stored_rules))
                self.items, self.rules_problem = self.items.replace_rules(rules), None
            except CuveeError as error:
                self.rules_problem = f"cannot apply the rules: {error}"

    def _update_attributes(self, items: dict) -> None:
        if self.rules_problem:
            self._applied_rules = None  # The new attributes may make the rules valid.
        try:
            self.items = self.items.update_attributes(items)
        except CuveeError:  # Each write was valid, but concurrent ones conflict.
            self.items, self._applied_rules = self.items.replace_attributes(items)[0], None
