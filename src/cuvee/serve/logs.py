"""Structured logs: one JSON object for each line of standard error."""

import json
import logging
import traceback
from datetime import UTC, datetime


class JSONFormatter(logging.Formatter):
    """Adds the entries of `extra={"fields": {...}}` to the time, level, process id and message."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # Without the exception's message, which can quote a history.
            frames = traceback.extract_tb(error.__traceback__)
            entry["exception"] = type(error).__name__
            entry["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return json.dumps(entry)


def configure_logging(access_log: bool) -> None:
    """Log this process's warnings, Cuvee's events and, with `access_log`, every request."""
    handler = logging.StreamHandler()
    handler.setFormatter(JSONFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("cuvee.serve").setLevel(logging.INFO)
    logging.getLogger("cuvee.serve.access").setLevel(logging.DEBUG if access_log else logging.INFO)
