import pytest

from benchmarks.cluster import start_loopback_cluster


@pytest.fixture(scope="package")
def client():
    """A real scheduler and two worker processes."""
    with start_loopback_cluster(2) as client:
        yield client


@pytest.fixture(autouse=True)
def _wait_for_both_workers(client):
    """Wait until a worker that the previous test killed has been replaced."""
    client.wait_for_workers(2, timeout=60)
