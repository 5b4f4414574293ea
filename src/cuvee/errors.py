"""Cuvee's exception classes."""


class CuveeError(ValueError):
    """An invalid input, option or environment. The message names the cause."""


class DivergedError(CuveeError):
    """Training diverged: its loss or parameters became non-finite or far too large."""
