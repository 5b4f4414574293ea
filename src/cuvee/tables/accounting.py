"""Accounting for every input row: it is used, merged with another, or left out for a reason."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from cuvee.arrays import Mask
from cuvee.data.events import Events
from cuvee.tables.messages import format_count

RETURNS_REASON, IMPUTED_ORDER_NOTE = "of returns", "before the user's others"
"""The ends of the notes by which later steps learn that some rows were changed by others."""


def has_note(notes: Iterable[str], ending: str) -> bool:
    return any(note.endswith(f" {ending}.") for note in notes)


@dataclass
class ReadReport:
    """The row counts and the notes of one read."""

    row_count: int = 0
    dropped_counts: Counter[str] = field(default_factory=Counter)
    """By reason, which completes the sentence "Left out 3 rows"."""
    notes: list[str] = field(default_factory=list)

    def drop_events(self, events: Events, is_dropped: Mask, reason: str) -> Events:
        """Return `events` without the dropped rows, and count those."""
        if count := int(is_dropped.sum()):
            self.dropped_counts[reason] += count
        return events.take(~is_dropped) if count else events

    def summarize_rows(self, used_count: int, merged_count: int, merge_rule: str) -> list[str]:
        """Return the notes, with each reason for leaving out rows and the totals."""
        dropped_count = self.dropped_counts.total()
        assert used_count + merged_count + dropped_count == self.row_count
        notes = [
            f"Left out {format_count(n, 'row')} {why}." for why, n in self.dropped_counts.items()
        ]
        notes += self.notes
        if merged_count:
            rows = format_count(merged_count, "duplicate row")
            notes.append(f"Merged {rows} with others of the same user and item: {merge_rule}.")
        if used_count < self.row_count:
            totals = f"used {used_count:,}, merged {merged_count:,}, left out {dropped_count:,}"
            notes.append(f"Of {format_count(self.row_count, 'row')}: {totals}.")
        return notes
