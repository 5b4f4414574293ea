"""Making Ctrl-C arrive wherever it falls.

Python discards an exception that is raised in a callback from C or in a finaliser. If the callback
was LLVM's, as it loads a kernel, the process then crashes.
"""

import _thread
import signal
import sys
import threading
from traceback import walk_stack
from types import FrameType
from typing import Any


def deliver_interrupts() -> None:
    """Install the handlers, unless the process ignores SIGINT, as background jobs do."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_signal)
        sys.unraisablehook = _handle_unraisable


def _handle_signal(number: int, frame: FrameType | None) -> None:
    callers = [caller.f_code for caller, _ in walk_stack(frame)]
    in_llvm = any("llvmlite" in code.co_filename for code in callers)
    if not in_llvm and _handle_unraisable.__code__ not in callers:
        raise KeyboardInterrupt
    _schedule_interrupt()


def _handle_unraisable(unraisable: Any) -> None:
    if unraisable.exc_type is KeyboardInterrupt:
        _schedule_interrupt()
    else:
        sys.__unraisablehook__(unraisable)


def _schedule_interrupt() -> None:
    threading.Timer(0.005, _thread.interrupt_main).start()
