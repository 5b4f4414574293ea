"""The command line. Commands import the library lazily, so that help is quick."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from cuvee import __version__
from cuvee.cli.backtest import backtest
from cuvee.cli.blend import blend
from cuvee.cli.compile import compile_kernels
from cuvee.cli.cross_validate import cross_validate
from cuvee.cli.demo import demo
from cuvee.cli.evaluate import evaluate
from cuvee.cli.experiments import experiments
from cuvee.cli.explain import explain
from cuvee.cli.export import export
from cuvee.cli.fit import fit
from cuvee.cli.inspect import inspect
from cuvee.cli.interrupts import deliver_interrupts
from cuvee.cli.predict import predict
from cuvee.cli.recommend import recommend
from cuvee.cli.report import report
from cuvee.cli.serve import serve
from cuvee.cli.similar import similar
from cuvee.cli.standard_output import configure_standard_output, discard_unwritable_output
from cuvee.cli.tune import tune
from cuvee.cli.update import update
from cuvee.databases.url import redact_passwords
from cuvee.errors import CuveeError
from cuvee.tables import escape_unprintable

app = App(
    name="cuvee",
    help="Recommendations from a blend of many unlike models.",
    version=__version__,
    default_parameter=Parameter(negative_iterable=()),
    result_action="return_value",
)

_COMMANDS: tuple[Callable[..., None], ...] = (
    demo,
    inspect,
    fit,
    predict,
    recommend,
    evaluate,
    backtest,
    cross_validate,
    report,
    similar,
    explain,
    export,
    update,
    serve,
    blend,
    tune,
    experiments,
)
for _index, _command in enumerate(_COMMANDS):
    app.command(_command, sort_key=_index)
app.command(compile_kernels, name="compile", sort_key=len(_COMMANDS))

_USER_ERROR, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _print_error("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        return _CLOSED_PIPE
    except MemoryError as error:
        _print_error(f"out of memory: {error}")
        return _USER_ERROR
    except (CuveeError, CycloptsError, OSError) as error:  # OSError: a full disk, for example.
        _print_error(" ".join(str(error).splitlines()))
        return _USER_ERROR
    return 0


def _print_error(message: str) -> None:
    print(f"cuvee: {escape_unprintable(redact_passwords(message))}", file=sys.stderr)


def main() -> None:
    """The `cuvee` command."""
    # Searching the libraries' modules for garbage, as they load and at exit, is a fifth of a start.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    deliver_interrupts()
    configure_standard_output()
    status = run()
    if status in (_INTERRUPTED, _CLOSED_PIPE):
        os._exit(status)  # Without waiting for threads that are still inside a kernel.
    if status:
        discard_unwritable_output()
    sys.exit(status)
