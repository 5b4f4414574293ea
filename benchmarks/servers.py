"""Starting a server on loopback, and loading it with wrk."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import psutil

import cuvee
from benchmarks.harness import Row

_START_TIMEOUT_SECONDS = 300
_WRK_SCRIPT = """
local users, queries, items = {}, {}, {}
local event_share, batch_size, value, count = 0, 1, "", 0
function init(arguments)
  for line in io.lines(arguments[1] .. "/users") do users[#users + 1] = line end
  for line in io.lines(arguments[1] .. "/items") do items[#items + 1] = line end
  for line in io.lines(arguments[1] .. "/queries") do
    queries[#queries + 1] = wrk.format("GET", "/recommend?user=" .. line)
  end
  event_share, batch_size, value = tonumber(arguments[2]), tonumber(arguments[3]), arguments[4]
  math.randomseed(os.time())
end
function request()
  count = count + 1
  if math.floor(count * event_share) == math.floor((count - 1) * event_share) then
    return queries[math.random(#queries)]
  end
  local events = {}
  for index = 1, batch_size do
    events[index] = string.format('{"user":%s,"item":%s,"value":%s,"event_id":"%d-%d"}',
      users[math.random(#users)], items[math.random(#items)], value, count, math.random(1e9))
  end
  local body = '{"events":[' .. table.concat(events, ",") .. "]}"
  return wrk.format("POST", "/events", {["Content-Type"] = "application/json"}, body)
end
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format('{"count":%d,"seconds":%f,"p50":%f,"p99":%f,"errors":%d}',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


class LoadGenerator:
    """Requests the lists of random users of `model`, and posts random events."""

    def __init__(
        self, directory: Path, model: cuvee.Recommender, seconds: int, connections: int
    ) -> None:
        data = model.ratings
        users, items = data.users.external_ids.to_list(), data.items.external_ids.to_list()
        (directory / "users").write_text("\n".join(map(json.dumps, users)))
        (directory / "items").write_text("\n".join(map(json.dumps, items)))
        (directory / "queries").write_text("\n".join(quote(str(user), "") for user in users))
        (script := directory / "requests.lua").write_text(_WRK_SCRIPT)
        self._command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", f"-s{script}"]
        self._directory, self._value = directory, data.scale[1] if data.kind == "ratings" else 1

    def measure(
        self,
        server: tuple[psutil.Popen, str],
        label: str,
        event_share: float = 0,
        batch_size: int = 1,
    ) -> Row:
        process, url = server
        arguments = map(str, (self._directory, event_share, batch_size, self._value))
        start_cpu_seconds = _read_cpu_seconds(process)
        output = subprocess.check_output([*self._command, url, "--", *arguments], text=True)
        cpu_seconds = _read_cpu_seconds(process) - start_cpu_seconds
        result = json.loads(output.splitlines()[-1])
        rate = result["count"] / result["seconds"]
        return {
            "load": label,
            "lists/s": round(rate * (1 - event_share)),
            "events/s": round(rate * event_share * batch_size),
            "p50, ms": f"{result['p50']:.1f}",
            "p99, ms": f"{result['p99']:.1f}",
            "CPU ms/request": f"{1000 * cpu_seconds / max(result['count'], 1):.3f}",
            "errors": result["errors"],
        }


@contextmanager
def run_server(*command: object) -> Iterator[tuple[psutil.Popen, str]]:
    """Run `command` with a free port as its last argument, and yield the process and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = psutil.Popen([*map(str, command), str(port)], env=environment)
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_SECONDS
    try:
        while not _is_serving(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command} did not start")
            time.sleep(0.1)
        yield process, url
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait()


def _is_serving(url: str) -> bool:
    try:
        with build_opener(ProxyHandler({})).open(f"{url}/openapi.json", timeout=5):
            return True
    except OSError:
        return False


def _read_cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children()])
