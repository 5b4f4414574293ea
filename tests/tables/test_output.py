"""Writing tables and compact files, and reading them back."""

import errno
import io
import os
import signal
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from cuvee.errors import CuveeError
from cuvee.tables import (
    check_output,
    escape_unprintable,
    read,
    read_table,
    save_compact,
    write_atomically,
    write_csv,
    write_table,
)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_batches_are_written_in_order(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("cuvee.tables.writing._BATCH_ROWS", 4)
    expected = pl.DataFrame({"user": [f"u{n}" for n in range(11)], "item": "x"})
    write_table(expected.iter_slices(3), tmp_path / f"out{suffix}")
    assert read_table(tmp_path / f"out{suffix}").equals(expected)
    assert len(list(tmp_path.iterdir())) == 1


def test_formulas_stay_text():
    out = io.BytesIO()
    write_csv(pl.DataFrame({"=id": ["=1+1", "@a", "-5", "+x", "a;=b"], "n": -1}), out)
    assert out.getvalue().decode().split() == [
        "'=id,n",
        "'=1+1,-1",
        "'@a,-1",
        "-5,-1",
        "'+x,-1",
        '"a;=b",-1',
    ]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), CuveeError)],
)
def test_a_failure_leaves_the_previous_file(file, tmp_path, suffix, error, expected_type):
    def generate_batches():
        yield pl.DataFrame({"a": [1]})
        raise error

    path = file("before", f"out{suffix}")
    with pytest.raises(expected_type):
        write_table(generate_batches(), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("before", [path])


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")
def test_replacing_keeps_the_mode_and_follows_a_link(file, tmp_path):
    path, link = file("before"), tmp_path / "link.csv"
    path.chmod(0o600)
    link.symlink_to(path)
    with write_atomically(link) as temporary:
        temporary.write_text("after")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("after", 0o600)
    with pytest.raises(CuveeError, match="overwrite the input"):
        check_output(link, [path])


def test_invalid_outputs_are_rejected(file, tmp_path):
    path = file("a")
    for arguments, message in [
        ((path, [None, path]), "overwrite the input"),
        ((path, [tmp_path]), "overwrite the input"),
        ((tmp_path,), "is a directory"),
        ((tmp_path / "no" / "out.csv",), "no directory"),
        ((tmp_path / "out.txt", (), [".csv"]), r"must end in \.csv"),
    ]:
        with pytest.raises(CuveeError, match=message):
            check_output(*arguments)


def test_control_characters_are_escaped():
    assert escape_unprintable("é\x1b[2J\n\u202e") == r"é\x1b[2J\n\u202e"


def test_importing_the_package_imports_no_heavy_library():
    code = "import sys, cuvee.tables; sys.exit(bool({'polars', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.ratings"])
def test_a_full_disk_leaves_the_previous_file(file, tmp_path, name):
    import resource

    frame = pl.DataFrame(np.random.default_rng(0).integers(2, 10**9, (9000, 2)), ["user", "item"])
    save, content = (save_compact, read(frame)) if "ratings" in name else (write_table, frame)
    path, limits = file("before", name), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CuveeError, match=f"cannot write .*{name}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            save(content, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("before", [path])


def test_titles_like_formulas_read_back(tmp_path):
    titles = ["=SUM(A1)", "'=quoted", "-1+1", "@home", "\t=tab", "<b>\x1b[2J"]
    write_table(pl.DataFrame({"item": titles, "title": titles}), tmp_path / "items.csv")
    ratings = read([(1, title, 3) for title in titles], items=tmp_path / "items.csv")
    assert (
        ratings.item_attributes.titles.to_list()
        == ratings.items.external_ids.to_list()
        == sorted(titles)
    )


def test_a_compact_file_of_titles_without_features(tmp_path):
    save_compact(read([(1, 1, 2)], items={"item": [1], "title": ["Up"]}), tmp_path / "a.ratings")
    features = read(tmp_path / "a.ratings").item_attributes
    assert (features.titles.to_list(), features.features.column_count) == (["Up"], 0)


def test_control_characters_reach_a_terminal_as_text():
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    frame = pl.DataFrame({"item\x07": ["\x1b[31mred", None], "rank": [1, 2]})
    write_csv(frame, terminal := Terminal())
    write_csv(frame, pipe := io.BytesIO())
    assert terminal.getvalue() == b"item\\x07,rank\n\\x1b[31mred,1\n,2\n"
    assert pipe.getvalue() == b"item\x07,rank\n\x1b[31mred,1\n,2\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")
def test_a_new_private_file_is_readable_by_its_owner_only(tmp_path):
    previous_umask = os.umask(0o022)
    try:
        for name, private in (("private", True), ("public", False)):
            with write_atomically(tmp_path / name, private=private) as temporary_path:
                assert temporary_path.parent.stat().st_mode & 0o777 == 0o700
    finally:
        os.umask(previous_umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"private": 0o600, "public": 0o644}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_next_write_removes_what_a_killed_process_left(tmp_path):
    path = tmp_path / "shop [1].cuvee"
    code = """
import os, signal, sys
from cuvee.tables import write_atomically
with write_atomically(sys.argv[1]) as path:
    path.write_text("history")
    path.with_name(".tmp-of-a-library").write_text("history")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    assert any(tmp_path.iterdir())
    (tmp_path / ".shop [1].cuvee.0a1b2c3d.part").write_text("left by version 0.1")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("after")
    assert list(tmp_path.iterdir()) == [path]


def run_with_standard_output(code, stdout, **environment):
    program = f"""
import sys
from cuvee.cli.standard_output import configure_standard_output, discard_unwritable_output
configure_standard_output()
try:
    {code}
    sys.stdout.flush()
except OSError:
    discard_unwritable_output()
    sys.exit(2)
"""
    command = [sys.executable, "-B", "-c", program]
    return subprocess.run(command, stdout=stdout, env=os.environ | environment)


def test_standard_output_escapes_what_its_encoding_lacks():
    code = r"print('\xe9\u5343')"
    result = run_with_standard_output(code, subprocess.PIPE, PYTHONIOENCODING="cp1252")
    assert result.stdout.strip() == b"\xe9\\u5343"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_truncated_standard_output_is_an_error(tmp_path, unbuffered):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100))"
    with (tmp_path / "out").open("wb") as stdout:
        code = f"{limit}; sys.stdout.buffer.write(b'x' * 200)"
        assert run_with_standard_output(code, stdout, PYTHONUNBUFFERED=unbuffered).returncode == 2
