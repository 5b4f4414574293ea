"""A pretrained sentence-transformers model, as a function from texts to embeddings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
lazy import torch
lazy from sentence_transformers import SentenceTransformer
lazy from transformers.utils import logging as transformers_logging

from cuvee import progress
from cuvee.arrays import Floats
from cuvee.compute.pytorch import require_neural_extra, select_device, use_one_torch_thread
from cuvee.compute.threads import limit_threads, over, spans
from cuvee.errors import CuveeError

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 32, 256
_MAX_TOKEN_COUNT = 256


class TextEncoder:
    """A loaded model. Code that comes with a model is never run.

    Args:
        source: The name of a model on the Hugging Face Hub, or a directory.

    Raises:
        CuveeError: The `neural` extra is missing, or the model cannot be loaded.
    """

    def __init__(self, source: str) -> None:
        require_neural_extra(f"the text encoder {source!r}", "sentence_transformers")
        directory = Path(source).expanduser()
        if not source.strip() or (source.startswith((".", "~", "/")) and not directory.is_dir()):
            raise CuveeError(f"the text encoder {source!r} is not a directory or a model's name")
        self.source = str(directory.resolve()) if directory.is_dir() else source
        """Loads the same model from any working directory."""
        try:
            with progress.track_task("Loading the text encoder"), _hide_progress_bars():
                self._model = SentenceTransformer(
                    self.source,
                    device=str(select_device()),
                    trust_remote_code=False,
                    model_kwargs={"dtype": torch.float32},  # Most CPUs emulate half precision.
                )
        except Exception as error:  # The hub, the file formats and the models have their own.
            cause = str(error).strip().partition("\n")[0]
            raise CuveeError(f"cannot load the text encoder {source!r}: {cause}") from error
        if _MAX_TOKEN_COUNT < (self._model.max_seq_length or 0) < math.inf:
            self._model.max_seq_length = _MAX_TOKEN_COUNT

    def encode_texts(self, texts: pl.Series) -> Floats:
        """Return a unit-length row for each of `texts`, which has no nulls and is not empty."""
        # Texts of similar length share a batch, since each is padded to the batch's longest.
        frame = texts.unique().to_frame("text")
        distinct = frame.sort(pl.col("text").str.len_bytes(), "text").to_series()
        is_cpu = self._model.device.type == "cpu"
        batches = spans(len(distinct), _CPU_BATCH_SIZE if is_cpu else _GPU_BATCH_SIZE)

        def encode_batch(start: int, stop: int) -> Floats:
            with use_one_torch_thread():
                embeddings = self._model.encode(
                    distinct[start:stop].to_list(),
                    batch_size=stop - start,
                    normalize_embeddings=True,
                    show_progress_bar=False,
                )
            advance()
            return embeddings

        with progress.track_task("Encoding text", len(batches)) as advance:
            # The first call configures the tokenizer, which no other thread may use meanwhile.
            parts = [encode_batch(*batches[0])]
            with limit_threads(None if is_cpu else 1), use_one_torch_thread():
                parts += over(batches[1:], encode_batch)
        rows = texts.replace_strict(distinct, np.arange(len(distinct))).to_numpy()
        return np.concatenate(parts, dtype=np.float32)[rows]


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Keep the library's own bars off the terminal, where they would break Cuvee's."""
    was_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()
