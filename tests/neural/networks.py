"""Small event logs, and Transformers with random weights, which need no PyTorch."""

import numpy as np

from cuvee.arrays import compute_offsets
from cuvee.data.events import EventLog
from cuvee.models.transformer.fitted import FittedTransformer, build_item_factors
from cuvee.models.transformer.network import NetworkWeights
from cuvee.models.transformer.windows import GAP_BUCKET_COUNT

ITEM_COUNT = 30


def make_log(has_baskets=False):
    generator = np.random.default_rng(0)
    offsets = compute_offsets([5, 0, 1, 14, 2, 9, 3])
    size = offsets[-1]
    is_new_step = generator.random(size) < (0.5 if has_baskets else 1)
    gaps = is_new_step * (4 ** generator.integers(0, 10, size) - 1)
    columns = generator.integers(ITEM_COUNT, size=size), gaps.cumsum(), is_new_step.cumsum()
    item, time, position = (column.astype(np.int32) for column in columns)
    return EventLog(offsets, item, np.ones(size, np.float32), time, position)


def make_random_transformer(log, max_length=8, item_count=ITEM_COUNT):
    generator = np.random.default_rng(1)
    weights = NetworkWeights.create_initial(8, 2, GAP_BUCKET_COUNT, generator).map_arrays(
        lambda array: 0.4 * generator.standard_normal(array.shape, np.float32)
    )
    item_factors = build_item_factors(generator.standard_normal((item_count, 8), np.float32), log)
    return FittedTransformer(log, weights, 2, max_length, item_factors, np.ones(item_count, bool))
