"""A compiler pass that omits reference counting from functions that only borrow arrays.

Numba counts a reference, with an atomic instruction, for every array variable and view. LLVM prunes
most of those, but some stay in the inner loops that inline a helper. A function that neither
creates nor returns an array needs none, because its caller keeps every array alive.
"""

from typing import Any, cast, override

from numba.core import ir, types
from numba.core.compiler_machinery import AnalysisPass, register_pass
from numba.core.extending import _Intrinsic

_VIEW_OPERATIONS = {
    "build_tuple",
    "exhaust_iter",
    "getiter",
    "iternext",
    "pair_first",
    "pair_second",
    "static_getitem",
}
_VIEW_TYPES = types.Array, types.ArrayIterator, types.EnumerateType, types.Pair, types.ZipType


@register_pass(mutates_CFG=False, analysis_only=True)
class OmitReferenceCounts(AnalysisPass):
    """Turns off Numba's runtime for a function if each of its statements is known to borrow."""

    _name = "cuvee_omit_reference_counts"

    def __init__(self) -> None:
        super().__init__()

    @override
    def run_pass(self, state: Any) -> bool:
        if _BorrowingAnalysis(state).is_function_borrowing():
            state.targetctx.enable_nrt = False  # Each compilation has a context of its own.
        return False


class _BorrowingAnalysis:
    def __init__(self, state: Any) -> None:
        self._state = state

    def is_function_borrowing(self) -> bool:
        state = self._state
        statements = (each for block in state.func_ir.blocks.values() for each in block.body)
        return (
            not self._is_counted(state.return_type)
            and all(map(self._is_view_or_scalar, state.typemap.values()))
            and all(map(self._is_statement_borrowing, statements))
        )

    def _is_counted(self, numba_type: Any) -> bool:
        return self._state.targetctx.data_model_manager[numba_type].contains_nrt_meminfo()

    def _has_counted(self, *variables: Any) -> bool:
        return any(self._is_counted(self._state.typemap[each.name]) for each in variables)

    def _is_view_or_scalar(self, numba_type: Any) -> bool:
        if isinstance(numba_type, types.BaseTuple):
            return all(map(self._is_view_or_scalar, cast(Any, numba_type)))
        return isinstance(numba_type, _VIEW_TYPES) or not self._is_counted(numba_type)

    def _is_statement_borrowing(self, statement: Any) -> bool:
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
            return not self._has_counted(statement.value, *filter(None, [index]))
        if not self._has_counted(*statement.list_vars()):
            return True
        if not isinstance(statement, ir.Assign):
            return False
        value = statement.value
        if not isinstance(value, ir.Expr) or value.op in _VIEW_OPERATIONS:
            return True
        if value.op == "getattr":  # A field of a named tuple, or a scalar such as `size`.
            is_field = isinstance(self._state.typemap[value.value.name], types.BaseTuple)
            return is_field or not self._has_counted(statement.target)
        if value.op == "getitem":
            return not self._has_counted(value.index)  # An array of indices makes a copy.
        return value.op == "call" and self._is_call_borrowing(value.func, statement.target)

    def _is_call_borrowing(self, function: Any, target: Any) -> bool:
        function_type = self._state.typemap[function.name]
        key = getattr(function_type, "typing_key", None)
        if isinstance(function_type, types.Dispatcher) or isinstance(key, _Intrinsic):
            return not self._has_counted(target)
        return key in (enumerate, len, zip)
