"""Fixtures for a real PostgreSQL server, which is temporary and listens on loopback only.

`postgres_url` is the URL of a new, empty database. Without PostgreSQL, its tests are skipped.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "s3cret-test-password"

_TIMEOUT_SECONDS = 120


def find_binary_directory():
    """Return the directory of `initdb` (Debian keeps it off the PATH), or None."""
    candidates = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    return next((Path(path).resolve().parent for path in candidates if path), None)


class PostgresServer:
    """A server with its data in `directory`. It can be stopped and restarted on the same port."""

    def __init__(self, binary_directory, directory):
        self._binary_directory, self._data_directory = binary_directory, directory / "data"
        self._process = None
        self._process_options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            shutil.chown(directory, "nobody")
            self._process_options["user"] = "nobody"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (directory / "password").write_text(PASSWORD)
        (directory / "password").chmod(0o644)
        self._run_tool(
            "initdb",
            f"--pgdata={self._data_directory}",
            "--username=cuvee",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        )

    def start(self):
        """Start the server, and block until it accepts connections."""
        settings = {
            "data_directory": self._data_directory,
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",
            "log_min_messages": "fatal",
        }
        command = [self._binary_directory / "postgres", "-D", self._data_directory]
        command += [f"--{name}={value}" for name, value in settings.items()]
        if shutil.which("setpriv"):  # The server then also stops if this process is killed.
            command = ["setpriv", "--pdeathsig=QUIT", *command]
        self._process = subprocess.Popen(command, **self._process_options)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._run_tool("pg_isready", "-h", "127.0.0.1", "-p", str(self.port), check=False):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("PostgreSQL did not start; see its standard error")
            time.sleep(0.05)

    def stop(self):
        """Disconnect all clients and stop the server, if it is running."""
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(_TIMEOUT_SECONDS)
            self._process = None

    def get_url(self, database="postgres"):
        return f"postgresql://cuvee:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(4)}"
        self._run_tool("createdb", f"--maintenance-db={self.get_url()}", name)
        return self.get_url(name)

    def drop_database(self, url):
        """Drop the database at `url`, unless the server is stopped."""
        if self._process is not None:
            name = url.rpartition("/")[2]
            self._run_tool("dropdb", "--force", f"--maintenance-db={self.get_url()}", name)

    def _run_tool(self, name, *arguments, check=True):
        command = [self._binary_directory / name, *arguments]
        return subprocess.run(command, check=check, **self._process_options).returncode


@contextmanager
def run_postgres_server(binary_directory):
    """Run a `PostgresServer` for the duration of the block, and then delete its data."""
    # Not pytest's tmp_path, whose parent directory only the current user may enter.
    with tempfile.TemporaryDirectory(prefix="cuvee-postgres-") as directory:
        server = PostgresServer(binary_directory, Path(directory))
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_server():
    if (binary_directory := find_binary_directory()) is None:
        pytest.skip("PostgreSQL is not installed")
    with run_postgres_server(binary_directory) as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    url = postgres_server.create_database()
    yield url
    postgres_server.drop_database(url)  # Deleting is cheapest before the files reach the disk.
