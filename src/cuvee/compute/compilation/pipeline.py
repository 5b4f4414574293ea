"""Numba's compiler pipeline, without the work that it would repeat.

Numba optimizes every function and generates its machine code and a Python wrapper, then links it
into each caller and does so again. Here a function that a kernel calls stays LLVM IR, which is
optimized once, as part of the kernel.
"""

from types import BuiltinFunctionType
from typing import Any, ClassVar, override

from llvmlite import binding as llvm
from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import AnnotateTypes

from cuvee.compute.compilation.borrowing import OmitReferenceCounts


class _MemoizedTyping:
    """A typing context that resolves each operator once for each tuple of operand types.

    Numba tries every overload of an operator, for each use and in each round of type inference.
    """

    _signatures: ClassVar[dict[tuple[Any, ...], Any]] = {}

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not isinstance(function, BuiltinFunctionType | types.Function):
            return self._context.resolve_function_type(function, arguments, keywords)
        key = function, *arguments
        if self._signatures.get(key) is None:
            self._signatures[key] = self._context.resolve_function_type(function, arguments, {})
        return self._signatures[key]


class _KernelLibrary(JITCodeLibrary):
    @override
    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the IR, because the whole library is optimized after linking."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_refprune_pass()
        passes.run(module, self._codegen._pass_builder())


class _CalleeLibrary(_KernelLibrary):
    """IR that is only linked into other libraries."""

    @override
    def _optimize_final_module(self) -> None:
        pass

    @override
    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    """Compiles a function for calls from Python."""

    _library_class = _KernelLibrary

    @override
    def define_pipelines(self) -> Any:
        state = self.state
        state.typingctx = _MemoizedTyping(state.typingctx)
        state.library = self._library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        (passes,) = super().define_pipelines()
        passes.add_pass_after(OmitReferenceCounts, AnnotateTypes)
        passes.finalize()
        return [passes]


class _CalleeCompiler(KernelCompiler):
    _library_class = _CalleeLibrary
    _forces_inlining = False

    @override
    def define_pipelines(self) -> Any:
        # Numba has copied the flags by now. It compiles its own functions, such as `np.zeros`,
        # again for each distinct copy.
        flags = self.state.flags
        flags.no_compile = flags.no_cpython_wrapper = True
        flags.forceinline = self._forces_inlining
        return super().define_pipelines()

    @override
    def compile_extra(self, function: Any) -> Any:
        result = super().compile_extra(function)
        key = result.fndesc  # Callers look a function up by its entry point, and it has none.
        result.target_context.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


class _InlineCalleeCompiler(_CalleeCompiler):
    _forces_inlining = True


class Callee(CPUDispatcher):
    """The form of a function that other compiled functions call. Python cannot call it."""

    def __init__(self, function: Any, options: dict[str, Any], is_inline: bool) -> None:
        compiler = _InlineCalleeCompiler if is_inline else _CalleeCompiler
        super().__init__(function, targetoptions=options, pipeline_class=compiler)

    @override
    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    @override
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Share one version among all constant integer arguments, which LLVM folds anyway."""
        arguments = [
            each.literal_type if isinstance(each, types.IntegerLiteral) else each
            for each in arguments
        ]
        return super().get_call_template(arguments, keywords)
