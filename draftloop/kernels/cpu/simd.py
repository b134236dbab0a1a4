"""Explicit vector arithmetic for Numba.

An auto-vectoriser may reorder a sum differently for a loop's body and its tail. These
intrinsics fix the order, which is what makes a row's result independent of its neighbours.
A vector may be wider than a register: LLVM splits it.
"""

from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, config
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # its stubs forget that callers omit the first argument
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def _register_file() -> tuple[int, int]:
    """Float32 lanes per vector register, and how many registers Numba's target has."""
    features = config.CPU_FEATURES  # type: ignore[attr-defined]
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 16, 32
    if "+avx2" in features:
        return 8, 16
    return 4, 32 if binding.get_process_triple().startswith(("aarch64", "arm64")) else 16


LANES, REGISTERS = _register_file()


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.width))


def emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, mask)


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, single, [0] * width)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(a.type, [a.type] * 3)
    name = f"llvm.fmuladd.v{a.type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [a, b, c])


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line to be read. A prefetch never faults, so any address will do."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [pointer, I32(0), I32(2), I32(1)])


def _element(context: Any, builder: Any, kind: Any, array: Any, index: Any, width: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), ir.VectorType(F32, width).as_pointer())


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, width: Any) -> Any:
    """`width` floats of a contiguous array, from flat element `index`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _element(context, builder, array, args[0], args[1], width.literal_value)
        return builder.load(pointer, align=4)

    return Vector(width.literal_value)(array, types.intp, width), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _element(context, builder, array, args[0], args[1], vector.width)
        builder.store(args[2], pointer, align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, array: Any, index: Any, width: Any) -> Any:
    """Start fetching what `load` would read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.ptrtoint(_element(context, builder, array, args[0], args[1], 1), I64)
        for offset in range(0, 4 * width.literal_value, 64):
            emit_prefetch(builder, builder.add(start, I64(offset)))

    return types.void(array, types.intp, width), emit


@intrinsic(prefer_literal=True)
def splat(typing: Any, scalar: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], width.literal_value)

    return Vector(width.literal_value)(types.float32, width), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_multiply_add(builder, *args)

    return a(a, b, c), emit


@intrinsic
def dot(typing: Any, a: Any, b: Any) -> Any:
    """The dot product, summed by halving. The width must be a power of two."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, width = builder.fmul(*args), a.width
        while width > 1:
            width //= 2
            low = emit_shuffle(builder, total, list(range(width)))
            high = emit_shuffle(builder, total, list(range(width, 2 * width)))
            total = builder.fadd(low, high)
        return builder.extract_element(total, I32(0))

    return types.float32(a, b), emit


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """Float32 e**x from additions and products alone, so that a loop over it vectorises.

    The argument is clamped to [-80, 80], which keeps every later product clear of denormals.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        x = builder.select(builder.fcmp_ordered("<", x, F32(-80)), F32(-80), x)
        x = builder.select(builder.fcmp_ordered(">", x, F32(80)), F32(80), x)
        # x = n ln 2 + r. Adding 1.5 * 2**23 rounds to a whole number, left in the low bits.
        rounder = F32(1.5 * 2**23)
        shifted = builder.fadd(builder.fmul(x, F32(1.4426950408889634)), rounder)
        n = builder.fsub(shifted, rounder)
        for part_of_ln2 in (0.693359375, -2.1219444005469057e-4):
            x = builder.fsub(x, builder.fmul(n, F32(part_of_ln2)))
        series = F32(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = builder.fadd(builder.fmul(series, x), F32(1 / factorial))
        power = builder.shl(builder.add(builder.bitcast(shifted, I32), I32(127)), I32(23))
        return builder.fmul(series, builder.bitcast(power, F32))

    return types.float32(types.float32), emit
