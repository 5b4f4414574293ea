"""Session biases: a per-user bias for each month, day, half hour, two minutes and second."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.random import create_random_state, sample_normal
from cuvee.compute.search import lower_bound
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.stored import Shape, Stored

_BUCKET_SECONDS = 30 * DAY, DAY, 1800, 120, 1
_INITIAL_VARIANCE = 0.02


class SessionEffects(Stored, tag="session_effects"):
    """A bias for each session: a time bucket of `bucket_seconds` in which a user has ratings."""

    bucket_seconds: int
    variance: float
    """The prior variance of a bias."""
    offsets: Annotated[Longs, Shape("users+1", splits="sessions")]
    bucket: Annotated[Ints, Shape("sessions")]
    """time // bucket_seconds, ascending within each user."""
    bias: Annotated[Floats, Shape("sessions")]

    @classmethod
    def from_ratings(
        cls, data: Ratings, bucket_seconds: int, variance: float
    ) -> tuple[SessionEffects, Ints]:
        """Return the sessions of `data` with zero biases, and the session index of each rating."""
        assert data.time is not None
        time, rows, session_index = data.time, data.rows, np.empty(len(data), np.int32)
        user_spans = split_rows_by_nnz(rows.offsets)

        def find_unique_keys(start: int, stop: int) -> Longs:
            entries = slice(rows.offsets[start], rows.offsets[stop])
            user = np.repeat(np.arange(start, stop), rows.counts[start:stop])
            keys = (user << 32) + time[entries] // bucket_seconds
            unique_keys, session_index[entries] = np.unique(keys, return_inverse=True)
            return unique_keys

        keys_by_span = over(user_spans, find_unique_keys)
        span_offsets = np.cumsum([0, *map(len, keys_by_span)])
        for (start, stop), offset in zip(user_spans, span_offsets.tolist(), strict=False):
            session_index[rows.offsets[start] : rows.offsets[stop]] += offset
        keys = np.concatenate([np.empty(0, np.int64), *keys_by_span])
        offsets = np.searchsorted(keys, (np.arange(rows.row_count + 1) << 32) - (1 << 31))
        bias = np.zeros(len(keys), np.float32)
        return cls(bucket_seconds, variance, offsets, keys.astype(np.int32), bias), session_index

    def check_invariants(self) -> None:
        if self.bucket_seconds < 1:
            raise ValueError(
                f"SessionEffects.bucket_seconds is {self.bucket_seconds}, expected at least 1"
            )

    def find_sessions(self, data: Ratings) -> tuple[SessionEffects, Ints]:
        """Apply `from_ratings` with this bucket size. Without times, each user has one session."""
        if data.time is None:
            data = replace(data, time=np.zeros_like(data.item))
        return SessionEffects.from_ratings(data, self.bucket_seconds, self.variance)

    def estimate_biases(self, session_index: Ints, residual: Floats, noise_variance: float) -> None:
        """Set each bias, in place, to the shrunk mean of its session's residuals."""
        counts = np.bincount(session_index, minlength=len(self.bias))
        sums = np.bincount(session_index, residual, len(counts))
        self.bias[:] = sums / (counts + noise_variance / self.variance)

    def reindex(self, old_user: Ints) -> SessionEffects:
        """Return the sessions of the users `old_user`; -1 is a user without sessions."""
        rows, positions = CSRPattern(self.offsets, self.bucket, 0).select_rows(old_user)
        return replace(self, offsets=rows.offsets, bucket=rows.indices, bias=self.bias[positions])

    def replace_users(self, replacement: SessionEffects, users: Ints) -> SessionEffects:
        """Return a copy in which `users[n]` has the sessions of user n of `replacement`."""
        user_count = len(self.offsets) - 1
        source = np.arange(user_count, dtype=np.int32)
        source[users] = user_count + np.arange(len(users))
        concatenated = replace(
            self,
            offsets=np.concatenate([self.offsets, replacement.offsets[1:] + self.offsets[-1]]),
            bucket=np.concatenate([self.bucket, replacement.bucket]),
            bias=np.concatenate([self.bias, replacement.bias]),
        )
        return concatenated.reindex(source)

    def add_biases(self, scores: Floats, pairs: Pairs) -> None:
        """Add to `scores`, in place, the bias of each pair whose time is in a known session."""
        if pairs.time is not None:
            sessions = self.bucket_seconds, self.offsets, self.bucket, self.bias
            over(spans(len(pairs)), _add_biases, pairs.user, pairs.time, *sessions, scores)

    def sample_biases(
        self, user_spans: list[tuple[int, int]], *arrays: object, seed: int
    ) -> SessionEffects:
        """Sample the biases in place, and return a copy with a new sample of `variance`.

        `arrays` are the arguments of `_sample_biases` from `row_offsets` to `session_index`.
        """
        arguments = *arrays, self.offsets, self.variance, seed, self.bias
        squared_sum = sum(over(user_spans, _sample_biases, *arguments))
        gamma_sample = np.random.default_rng(seed).gamma(0.5 + len(self.bias) / 2)
        return replace(self, variance=(0.01 + squared_sum / 2) / gamma_sample)


def select_session_effects(data: Ratings) -> list[tuple[SessionEffects, Ints]]:
    """Return `SessionEffects.from_ratings` for each bucket size that `data` can identify.

    A size must split the sessions of the next larger one, and must not give each rating its own.
    """
    selected: list[tuple[SessionEffects, Ints]] = []
    if data.time is None:
        return selected
    resolution_seconds = int(np.gcd.reduce(data.time[:: 1 + len(data) // 100_000]))
    session_count = int(np.count_nonzero(data.rows.counts))
    for seconds in _BUCKET_SECONDS:
        if seconds >= min(resolution_seconds, DAY):
            effects, session_index = SessionEffects.from_ratings(data, seconds, _INITIAL_VARIANCE)
            if 1.05 * session_count < len(effects.bias) < 0.95 * len(data):
                selected.append((effects, session_index))
                session_count = len(effects.bias)
    return selected


@kernel
def _add_biases(
    start: int,
    stop: int,
    user: Ints,
    time: Ints,
    bucket_seconds: int,
    offsets: Longs,
    bucket: Ints,
    bias: Floats,
    scores: Floats,
) -> None:
    for n in range(start, stop):
        if user[n] >= 0:
            end, query_bucket = offsets[user[n] + 1], time[n] // bucket_seconds
            session = lower_bound(bucket, offsets[user[n]], end, query_bucket)
            if session < end and bucket[session] == query_bucket:
                scores[n] += bias[session]


@kernel
def _sample_biases(
    start: int,
    stop: int,
    row_offsets: Longs,
    item: Ints,
    user_weight: Floats,
    item_weight: Floats,
    target: Floats,
    error: Floats,
    session_index: Ints,
    offsets: Longs,
    variance: float,
    seed: int,
    bias: Floats,
) -> float:
    """Sample `bias`, update `target` and `error`, and return the sum of the squared biases."""
    state, first, squared_sum = create_random_state(seed, start), offsets[start], 0.0
    error_sums = np.zeros(offsets[stop] - first, np.float32)
    weight_sums = np.zeros(offsets[stop] - first, np.float32)
    row_start, row_stop = np.uint64(row_offsets[start]), np.uint64(row_offsets[stop])
    for row in range(row_start, row_stop):
        n, weight = np.uint64(session_index[row] - first), item_weight[np.uint32(item[row])]
        error_sums[n] += weight * error[row]
        weight_sums[n] += weight
    deltas = error_sums  # Each sum is read once and then overwritten.
    for user in range(start, stop):
        for session in range(offsets[user], offsets[user + 1]):
            n = session - first
            precision = 1 / variance + user_weight[user] * weight_sums[n]
            residual_sum = user_weight[user] * (error_sums[n] + weight_sums[n] * bias[session])
            new = (residual_sum + np.sqrt(precision) * sample_normal(state)) / precision
            deltas[n], bias[session] = new - bias[session], new
            squared_sum += new * new
    for row in range(row_start, row_stop):
        delta = deltas[np.uint64(session_index[row] - first)]
        target[row] -= delta
        error[row] -= delta
    return squared_sum
