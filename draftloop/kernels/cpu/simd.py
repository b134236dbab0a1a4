"""Explicit vector arithmetic for Numba.

An auto-vectoriser may reorder a sum differently for a loop's body and its tail. These
intrinsics fix the order, which is what makes a row's result independent of its neighbours.
A vector may be wider than a register: LLVM splits it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, config
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # its stubs forget that callers omit the first argument
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
_FLOATS = types.Array(types.float32, 1, "C")


def _features() -> str:
    features = config.CPU_FEATURES  # type: ignore[attr-defined]
    return binding.get_host_cpu_features().flatten() if features is None else features


def _register_file() -> tuple[int, int]:
    """Float32 lanes per vector register, and how many registers Numba's target has."""
    features = _features()
    if "+avx512f" in features:
        return 16, 32
    if "+avx2" in features:
        return 8, 16
    return 4, 32 if _ARM else 16


LANES, REGISTERS = _register_file()
ZEN = (config.CPU_NAME or binding.get_host_cpu_name()).startswith("znver")  # type: ignore[attr-defined]
SPARE_ADDERS = ZEN and LANES == 16  # beside the multipliers, with registers enough to use them
# The instruction that multiplies pairs of int16s and adds each pair up. LLVM makes VNNI's of it.
_PAIRS = {16: ("+avx512bw", "avx512.pmaddw.d.512"), 8: ("+avx2", "avx2.pmadd.wd")}.get(LANES)
HAS_PAIRS = _PAIRS is not None and _PAIRS[0] in _features()
LINE = 64  # bytes of cache
DOTS = 8  # products that `dots` gives


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.width))


def emit_at(builder: Any, address: Any, index: Any, stride: Any) -> Any:
    stride = I64(stride) if isinstance(stride, int) else stride
    return builder.add(address, builder.mul(index, stride))


def emit_least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [x.type for x in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, vector, mask)


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, single, [0] * width)


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = "llvm.fmuladd.f32" if a.type == F32 else f"llvm.fmuladd.v{a.type.count}f32"
    return emit_call(builder, name, a.type, a, b, c)


def emit_pair_products(builder: Any, words: Any, shorts: Any) -> Any:
    """For each word, the dot product of its two int16s with two of `shorts`. See HAS_PAIRS."""
    assert _PAIRS
    pairs = builder.bitcast(words, shorts.type)
    return emit_call(builder, f"llvm.x86.{_PAIRS[1]}", words.type, pairs, shorts)


def emit_from_halves(builder: Any, bits: Any) -> Any:
    """Float32s from a vector of the bits of finite float16s."""
    count = bits.type.count
    floats, words = ir.VectorType(F32, count), ir.VectorType(I32, count)
    if _ARM or "+f16c" in _features():
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), count)), floats)
    # With no instruction for it, LLVM would call a function that Numba does not link.
    moved = builder.shl(builder.sext(bits, words), words([13] * count))
    small = builder.bitcast(builder.and_(moved, words([-0x70000001] * count)), floats)
    return builder.fmul(small, floats([2.0**112] * count))


def emit_prefetch(builder: Any, address: Any, near: bool = True) -> None:
    """Prefetch into L1 if `near`, else L2. A prefetch never faults, so any address will do."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [pointer, I32(0), I32(3 if near else 2), I32(1)])


def _element(context: Any, builder: Any, kind: Any, array: Any, index: Any, width: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), ir.VectorType(F32, width).as_pointer())


@intrinsic
def address(typing: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, I64)

    return types.int64(array), emit


def _emit_floats(context: Any, builder: Any, data: Any, count: Any) -> Any:
    array = context.make_array(_FLOATS)(context, builder)
    context.populate_array(
        array, data=data, shape=[count], strides=[I64(4)], itemsize=I64(4), meminfo=None
    )
    return array._getvalue()


@intrinsic(prefer_literal=True)
def local_floats(typing: Any, count: Any) -> Any:
    """An array on the caller's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = cgutils.alloca_once(builder, F32, count.literal_value)
        data.align = LINE
        return _emit_floats(context, builder, data, I64(count.literal_value))

    return _FLOATS(count), emit


@intrinsic
def floats_at(typing: Any, start: Any, count: Any) -> Any:
    """An array over memory that something else owns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_floats(context, builder, builder.inttoptr(args[0], F32.as_pointer()), args[1])

    return _FLOATS(types.int64, types.int64), emit


@intrinsic
def integer_at(typing: Any, start: Any, index: Any) -> Any:
    """One of the 64-bit integers that begin at the address `start`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], I64.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def call(typing: Any, start: Any, arguments: Any) -> Any:
    """Call the routine at the address `start`, with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        values = cgutils.unpack_tuple(builder, args[1])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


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
        for offset in range(0, 4 * width.literal_value, LINE):
            emit_prefetch(builder, builder.add(start, I64(offset)), near=False)

    return types.void(array, types.intp, width), emit


@intrinsic(prefer_literal=True)
def splat(typing: Any, scalar: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], width.literal_value)

    return Vector(width.literal_value)(types.float32, width), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), lambda context, builder, signature, args: emit_multiply_add(builder, *args)


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def multiply(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def next_lanes(typing: Any, vector: Any) -> Any:
    """Each lane's neighbour: lanes 0 and 1 change places, as do 2 and 3, and so on."""
    lanes = [lane ^ 1 for lane in range(vector.width)]
    return vector(vector), lambda _, builder, __, args: emit_shuffle(builder, args[0], lanes)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: _emit_maximum(builder, *args)


def _halving(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0]
        while (half := vector.type.count // 2) > 0:
            low, high = list(range(half)), list(range(half, 2 * half))
            vector = combine(
                builder, emit_shuffle(builder, vector, low), emit_shuffle(builder, vector, high)
            )
        return builder.extract_element(vector, I32(0))

    return emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    return types.float32(vector), _halving(ir.IRBuilder.fadd)


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    return types.float32(vector), _halving(_emit_maximum)


def _emit_pair_sums(builder: Any, a: Any, b: Any, count: int) -> Any:
    """The first `count` sums of neighbours, in `a` and then `b`."""
    masks = (
        ir.Constant(ir.VectorType(I32, count), list(range(odd, 2 * count, 2))) for odd in (0, 1)
    )
    return builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in masks))


@intrinsic(prefer_literal=True)
def dots(typing: Any, query: Any, keys: Any, starts: Any, first: Any, width: Any) -> Any:
    """The products of `query` with DOTS keys, which begin at `starts[first:]`, `width` at a time.

    They share the shuffles that add up their lanes. Each is summed in the same order.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = width.literal_value
        table = context.make_array(starts)(context, builder, args[2]).data
        begins = [
            builder.load(builder.gep(table, [builder.add(args[3], I64(i))])) for i in range(DOTS)
        ]
        sums = [cgutils.alloca_once_value(builder, ir.VectorType(F32, lanes)(None)) for _ in begins]
        size = context.make_array(query)(context, builder, args[0]).nitems
        with cgutils.for_range_slice(builder, I64(0), size, I64(lanes)) as (at, _):
            own = builder.load(_element(context, builder, query, args[0], at, lanes), align=4)
            for begin, partial in zip(begins, sums, strict=True):
                key = _element(context, builder, keys, args[1], builder.add(begin, at), lanes)
                product = emit_multiply_add(
                    builder, own, builder.load(key, align=4), builder.load(partial)
                )
                builder.store(product, partial)
        vectors = list(map(builder.load, sums))
        while len(vectors) * lanes > DOTS and len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [_emit_pair_sums(builder, a, b, lanes) for a, b in pairs]
        if lanes > DOTS:
            return _emit_pair_sums(builder, vectors[0], vectors[0], DOTS)
        in_order = ir.Constant(ir.VectorType(I32, DOTS), list(range(DOTS)))
        return builder.shuffle_vector(vectors[0], vectors[-1], in_order)

    return Vector(DOTS)(query, keys, starts, types.intp, width), emit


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
        shifted = emit_multiply_add(builder, x, F32(1.4426950408889634), rounder)
        n = builder.fsub(shifted, rounder)
        for part_of_ln2 in (0.693359375, -2.1219444005469057e-4):
            x = emit_multiply_add(builder, n, F32(-part_of_ln2), x)
        series = F32(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = emit_multiply_add(builder, series, x, F32(1 / factorial))
        power = builder.shl(builder.add(builder.bitcast(shifted, I32), I32(127)), I32(23))
        return builder.fmul(series, builder.bitcast(power, F32))

    return types.float32(types.float32), emit
