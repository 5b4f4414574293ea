import pytest


@pytest.fixture
def file(tmp_path):
    """A function that writes text or bytes to a file and returns its path."""

    def write_file(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_file


@pytest.fixture
def small_blocks(monkeypatch):
    """Make small files span several blocks."""
    monkeypatch.setattr("cuvee.tables.text.BLOCK_BYTES", 64)
