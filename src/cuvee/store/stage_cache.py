"""A disk cache of trained stages, so that a fit can resume or add base models."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cuvee import __version__
from cuvee.data.ratings import Ratings
from cuvee.ensemble.fold_training import StageCache, StageResult
from cuvee.errors import CuveeError
from cuvee.store.file import compute_fingerprint, load, save


@dataclass(frozen=True)
class DiskStageCache(StageCache):
    """Stores each stage under a digest of Cuvee's version, the data and the stage's key."""

    directory: Path
    data_fingerprint: str

    @classmethod
    def from_directory(cls, directory: Path, data: Ratings) -> DiskStageCache:
        """Return the cache of stages trained on `data`, creating `directory` if necessary."""
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CuveeError(f"cannot use {directory} as workdir: {error.strerror}") from None
        return cls(directory.resolve(), compute_fingerprint(data))

    def get_or_train(self, key: object, train: Callable[[], StageResult]) -> StageResult:
        serialized_key = json.dumps([__version__, self.data_fingerprint, key])
        digest = hashlib.sha256(serialized_key.encode()).hexdigest()
        path = self.directory / f"{digest[:32]}.stage"
        with suppress(CuveeError):  # A missing or damaged stage is trained again.
            return load(path, StageResult)
        result = train()
        save(result, path)
        return result
