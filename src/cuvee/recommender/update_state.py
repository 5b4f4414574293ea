"""What a model remembers of its updates: erasures, applied files and event-store cursors."""

import hashlib
from dataclasses import field, replace
from typing import Annotated

import numpy as np
import polars as pl

from cuvee.arrays import Longs
from cuvee.data.ids import cast_to_ids, normalize_ids
from cuvee.stored import Shape, Stored

NEVER_ERASED = np.iinfo(np.int64).min
"""The erasure time of a user who was not erased."""


class UpdateState(Stored, tag="update_state"):
    """The state that makes updates idempotent and erasures permanent. It holds no id in clear."""

    erased_user_hashes: Annotated[Longs, Shape("erasures")] = field(
        default_factory=lambda: np.empty(0, np.int64)
    )
    """A 64-bit hash of each erased user's id, in ascending order."""
    erasure_times: Annotated[Longs, Shape("erasures")] = field(
        default_factory=lambda: np.empty(0, np.int64)
    )
    """For each hash, the Unix time up to which that user's rows are rejected."""
    applied_digests: tuple[str, ...] = ()
    """Digests of the applied tables whose events had no time or position to be recognized by."""
    event_cursors: dict[str, int] = field(default_factory=dict)
    """For each event store's id, the sequence number of the last change that was applied."""

    def get_erasure_times(self, external_ids: pl.Series) -> Longs:
        """Return each user's latest erasure time in Unix seconds, or `NEVER_ERASED`."""
        if not len(self.erased_user_hashes):
            return np.full(len(external_ids), NEVER_ERASED)
        hashes = _hash_ids(external_ids)
        indices = np.searchsorted(self.erased_user_hashes, hashes)
        is_erased = self.erased_user_hashes.take(indices, mode="clip") == hashes
        return np.where(is_erased, self.erasure_times.take(indices, mode="clip"), NEVER_ERASED)

    def add_erasures(self, external_ids: pl.Series, times: Longs | int) -> UpdateState:
        """Return the state with these users erased at `times`, in Unix seconds."""
        all_hashes = np.append(self.erased_user_hashes, _hash_ids(external_ids))
        all_times = np.append(self.erasure_times, np.broadcast_to(times, len(external_ids)))
        hashes, indices = np.unique(all_hashes, return_inverse=True)
        latest_times = np.full(len(hashes), NEVER_ERASED)
        np.maximum.at(latest_times, indices, all_times)
        return replace(self, erased_user_hashes=hashes, erasure_times=latest_times)


def _hash_ids(external_ids: pl.Series) -> Longs:
    """Hash the normalized ids. Polars' own hash is not stable between its versions."""
    texts = normalize_ids(cast_to_ids(external_ids).cast(pl.String)).fill_null("")
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<i8")
