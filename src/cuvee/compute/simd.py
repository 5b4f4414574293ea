"""SIMD intrinsics for kernels: a vector of eight float32 lanes, with + - * and /.

LLVM vectorizes short loops of unknown length poorly, such as those over a factor vector. Kernels
therefore iterate explicitly over the rows of a padded matrix (see `allocate_padded`):

    total = splat(0)
    for f in range(0, p.shape[1], LANES):
        total += load(p, user, f) * load(q, item, f)
    score = lane_sum(total)

A scalar operand is broadcast to every lane. `load`, `store`, `prefetch` and `splat` have the names
of the instructions, and do not check bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cuvee.arrays import Floats, allocate_aligned
from cuvee.compute.kernel import inline

LANES = 8

_INT = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def get_padded_width(width: int) -> int:
    """Round `width` up to a multiple of `LANES`."""
    return -(-width // LANES) * LANES


def allocate_padded(row_count: int, width: int) -> Floats:
    """Return a cache-line-aligned float32 zero matrix, `get_padded_width(width)` columns wide."""
    return allocate_aligned((row_count, get_padded_width(width)), np.float32)


def pad_matrix(matrix: np.ndarray) -> Floats:
    """Copy `matrix` into the layout of `allocate_padded`."""
    result = allocate_padded(*matrix.shape)
    result[:, : matrix.shape[1]] = matrix
    return result


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_vector_type = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _define_intrinsic(typing_function: Callable[..., Any]) -> Any:
    """Wrap Numba's `intrinsic` as Any, because callers omit the typing-context parameter."""
    return intrinsic(typing_function)


def _is_matrix(value_type: Any) -> bool:
    is_array = isinstance(value_type, types.Array)
    return is_array and (value_type.dtype, value_type.ndim, value_type.layout) == (
        types.float32,
        2,
        "C",
    )


def _emit_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    row, column = (context.cast(builder, values[n], signature.args[n], types.intp) for n in (1, 2))
    start = builder.mul(row, builder.extract_value(matrix.shape, 1))
    element = builder.gep(builder.gep(matrix.data, [start]), [column])
    return builder.bitcast(element, _VECTOR.as_pointer())


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _vector_type:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT, LANES), None))


@_define_intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + LANES]"""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(
            _emit_address(context, builder, signature, values), align=4, typ=_VECTOR
        )

    return (_vector_type(matrix, row, column), emit_code) if _is_matrix(matrix) else None


@_define_intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """matrix[row, column : column + LANES] = vector"""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _emit_address(context, builder, signature, values), align=4)

    return (
        (types.void(matrix, row, column, _vector_type), emit_code) if _is_matrix(matrix) else None
    )


@_define_intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Prefetch the cache line that contains matrix[row, column]."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(
            _emit_address(context, builder, signature, values), cgutils.voidptr_t
        )
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return (types.void(matrix, row, column), emit_code) if _is_matrix(matrix) else None


@_define_intrinsic
def splat(_: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[0], signature.args[0])

    return _vector_type(scalar), emit_code


@_define_intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    """Return the horizontal sum of `vector` as a float32."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        partial_sums, width = values[0], LANES
        while (width := width // 2) >= 1:
            halves = (list(range(start, start + width)) for start in (0, width))
            masks = [ir.Constant(ir.VectorType(_INT, width), half) for half in halves]
            partial_sums = builder.fadd(
                *(builder.shuffle_vector(partial_sums, partial_sums, mask) for mask in masks)
            )
        return builder.extract_element(partial_sums, _INT(0))

    return types.float32(_vector_type), emit_code


def _emit_llvm_call(builder: Any, name: str, vectors: Any) -> Any:
    function_type = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
    function = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.{name}.v{LANES}f32"
    )
    return builder.call(function, vectors)


@_define_intrinsic
def lane_sqrt(_: Any, vector: Any) -> Any:
    """Return the element-wise square root."""
    return _vector_type(_vector_type), lambda _, builder, __, values: _emit_llvm_call(
        builder, "sqrt", values
    )


@_define_intrinsic
def lane_max(_: Any, left: Any, right: Any) -> Any:
    """Return the element-wise maximum."""
    return _vector_type(_vector_type, _vector_type), lambda _, builder, __, values: _emit_llvm_call(
        builder, "maxnum", values
    )


def _define_arithmetic(opcode: str, *operators: Any) -> None:
    """Define `operators` on vectors. An `overload` would compile a function for each use."""

    def infer_type(left: Any, right: Any) -> Any:
        return _vector_type if _vector_type in (left, right) else None

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        operands = [
            _emit_broadcast(context, builder, value, value_type) for value, value_type in pairs
        ]
        return getattr(builder, opcode)(*operands, flags=["contract"])

    for python_operator in operators:
        type_callable(python_operator)(lambda _: infer_type)
        lower_builtin(python_operator, _VectorType, _VectorType)(emit_code)
        lower_builtin(python_operator, _VectorType, types.Number)(emit_code)
        lower_builtin(python_operator, types.Number, _VectorType)(emit_code)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv, operator.itruediv)


@inline
def dot(left: Floats, left_row: int, right: Floats, right_row: int) -> np.float32:
    """Return the dot product of two rows of padded matrices."""
    total = splat(0)
    for f in range(0, left.shape[1], LANES):
        total += load(left, left_row, f) * load(right, right_row, f)
    return lane_sum(total)


@inline
def add_scaled(target: Floats, row: int, scale: float, source: Floats, source_row: int) -> None:
    """target[row] += scale * source[source_row], on padded matrices."""
    for f in range(0, target.shape[1], LANES):
        store(target, row, f, load(target, row, f) + scale * load(source, source_row, f))
