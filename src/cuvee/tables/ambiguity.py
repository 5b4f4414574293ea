"""One error message for everything that is ambiguous about a table."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cuvee.errors import CuveeError
from cuvee.tables.messages import escape_unprintable
from cuvee.tables.read_options import ReadOptions


class AmbiguityError(CuveeError):
    """A table has several readings. `suggestion` holds the read options of the likeliest."""

    def __init__(self, message: str, **suggestion: Any) -> None:
        super().__init__(message)
        self.suggestion = suggestion


def describe_ambiguities(
    error: AmbiguityError,
    options: ReadOptions,
    try_read: Callable[[ReadOptions], object],
    path: str | None,
) -> str:
    """Return a message with `error`, the errors that would follow it, and options that work.

    Each suggestion is applied and `try_read` is called again, so the user gets all open questions
    in one run, and options are proposed only if the table was read with them.
    """
    questions, suggested = [str(error)], dict[str, Any]()
    while not error.suggestion.items() <= suggested.items() and len(questions) < 10:
        suggested |= error.suggestion
        try:
            try_read(options := replace(options, **error.suggestion))
        except CuveeError as next_error:
            questions.append(str(next_error))
            error = next_error if isinstance(next_error, AmbiguityError) else error
        else:
            command = ["cuvee", "inspect", path] if path else []
            keywords = ", ".join(f"{name}={value!r}" for name, value in options.to_dict().items())
            command_line = escape_unprintable(shlex.join([*command, *options.to_flags()]))
            return (
                f"{_format_list(questions)}\nCheck the likeliest reading, which works:\n"
                f"  {command_line}\n  (in Python: {keywords})"
            )
    return _format_list(questions)


def _format_list(questions: list[str]) -> str:
    heading = [f"{len(questions)} open questions:"] * (len(questions) > 1)
    return "\n- ".join([*heading, *questions])
