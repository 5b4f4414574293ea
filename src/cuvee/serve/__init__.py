"""The HTTP server: recommendations, live events and operations. It requires the `serve` extra."""

from importlib.util import find_spec

from cuvee.errors import CuveeError

if not all(map(find_spec, ("fastapi", "httptools", "prometheus_client", "uvicorn"))):
    raise CuveeError(
        "serving requires the serve extra: pip install fastapi httptools prometheus-client uvicorn"
    )

from cuvee.serve.access import ApiKeys
from cuvee.serve.app import create_app
from cuvee.serve.options import AppOptions
from cuvee.serve.server import serve
from cuvee.serve.watcher import Watcher

__all__ = ["ApiKeys", "AppOptions", "Watcher", "create_app", "serve"]
