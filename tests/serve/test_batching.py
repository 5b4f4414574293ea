import asyncio
import threading

import pytest

from cuvee.serve.batching import Batcher


@pytest.mark.parametrize(
    ("max_batch_size", "expected"), [(9, [[0], [1, 2, 3, 4]]), (3, [[0], [1, 2, 3], [4]])]
)
def test_the_next_batch_waits_for_arrivals_until_they_stop_or_fill_it(max_batch_size, expected):
    batches, futures, arrivals = [], [], [2, 3, 4]
    released = threading.Event()

    def record_batch(values):
        assert released.wait(60)
        batches.append(values)
        return values

    async def submit_next_arrival():
        if arrivals:
            futures.append(batcher.submit(arrivals.pop(0)))

    async def submit_all():
        futures.append(batcher.submit(0))
        await asyncio.sleep(0)  # The first batch starts without waiting.
        futures.append(batcher.submit(1))
        released.set()
        await futures[-1]
        await submit_next_arrival()
        return await asyncio.gather(*futures)

    batcher = Batcher(record_batch, max_batch_size, 1, submit_next_arrival)
    assert asyncio.run(submit_all()) == [0, 1, 2, 3, 4]
    assert batches == expected
