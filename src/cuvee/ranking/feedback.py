"""Which values count as likes, and which as dislikes."""

from cuvee.data.metadata import Dataset
from cuvee.ranking.config import Lists

_DISLIKED_SHARE_OF_SCALE = 0.2


def get_relevance_threshold(data: Dataset, lists: Lists | None) -> float:
    """Return the lowest relevant rating: by default, the first level from the mean up."""
    if data.kind == "events":
        return 0.0
    if lists is not None and lists.liked is not None:
        return lists.liked
    if data.levels is None or not len(data):
        return data.mean
    return float(data.levels[data.levels >= data.mean].min(initial=data.scale[1]))


def get_dislike_threshold(data: Dataset, relevance_threshold: float) -> float | None:
    """Return the highest value that is a dislike: 1.8 of five stars, or an event total of 0."""
    if data.kind == "events":
        return 0.0
    low, high = data.scale
    threshold = low + _DISLIKED_SHARE_OF_SCALE * (high - low)
    # Where most ratings are at the bottom of the scale, they are no sign of dislike.
    threshold = min(threshold, (low + relevance_threshold) / 2)
    return threshold if threshold < relevance_threshold and low < high else None
