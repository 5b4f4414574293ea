"""A least-recently-used cache of encoded responses."""

from collections import OrderedDict
from collections.abc import Hashable

_ENTRY_OVERHEAD_BYTES = 400
"""The approximate size of a key and its dictionary entry."""


class ResponseCache:
    """Holds about `capacity_bytes`; 0 disables it. It is used on the event loop only."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = capacity_bytes
        self._responses: OrderedDict[Hashable, bytes] = OrderedDict()

    def get(self, key: Hashable) -> bytes | None:
        if (response := self._responses.get(key)) is not None:
            self._responses.move_to_end(key)
        return response

    def put(self, key: Hashable, response: bytes) -> None:
        if key in self._responses:
            return
        self._responses[key] = response
        self._free_bytes -= len(response) + _ENTRY_OVERHEAD_BYTES
        while self._free_bytes < 0:
            self._free_bytes += len(self._responses.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES
