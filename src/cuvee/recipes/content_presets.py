"""The base models that use the items' attributes, sized from the data's shape."""

from cuvee.data.ratings import Ratings
from cuvee.models.base import Model
from cuvee.models.content.model import ContentRidge
from cuvee.recipes.implicit_presets import Effort

_NEIGHBOUR_COUNTS = {"fast": 24, "default": 64, "best": 128}
_MAX_LINK_COUNTS = {"fast": 2_000_000, "default": 12_000_000, "best": 60_000_000}
_MIN_NEIGHBOUR_COUNT = 8
_VIEW_DECAYS = 0.0, 0.7


def select_content_models(data: Ratings, effort: Effort, is_ordered: bool) -> dict[str, Model]:
    """Return the models by name, which are none if the items have no attributes.

    Args:
        is_ordered: The validation set follows the histories, so their last items matter most.
    """
    if data.item_attributes is None or data.item_attributes.is_empty:
        return {}
    affordable_count = max(_MAX_LINK_COUNTS[effort] // len(data.items), _MIN_NEIGHBOUR_COUNT)
    neighbours = min(_NEIGHBOUR_COUNTS[effort], affordable_count)
    views = _VIEW_DECAYS if is_ordered else ()
    return {"ContentRidge": ContentRidge(neighbours=neighbours, views=views)}
