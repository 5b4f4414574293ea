"""The model file: a safetensors file of arrays, with JSON that describes the objects."""

from cuvee.store.file import load, save
from cuvee.store.migrations import FORMAT

__all__ = ["FORMAT", "load", "save"]
