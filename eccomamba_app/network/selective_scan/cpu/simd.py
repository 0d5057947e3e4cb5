"""A vector of 16 float32 values for Numba kernels, with the memory access and maths that they need.

LLVM's auto-vectoriser cannot keep a recurrence's state in registers, so the kernels spell vectors out.
Vectors take + - * / with each other and with numbers. Offsets count elements, not bytes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from eccomamba_app.network.selective_scan.cpu.native import LANES, processor
from eccomamba_app.network.selective_scan.polynomials import EXP2, LOG1P, ROUGH_EXP2

LOG2_E = math.log2(math.e)

_X86 = binding.get_process_triple().startswith("x86_64")
_AVX512 = "+avx512f" in processor()[1].split(",")

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS, _SHORTS = (ir.VectorType(element, LANES) for element in (_F32, _I32, _I16))


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _Vector()
_POINTER = types.CPointer(types.float32)
_WORDS = types.CPointer(types.int64)

inline = numba.njit(  # type: ignore[call-overload]
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False
)


def to_llvm(function: Callable[..., None], name: str) -> str:
    """A module with the kernel as the C function `void name(int64_t *words)`."""
    compiled = inline(function)
    compiled.compile((_WORDS,))
    return f"""{compiled.inspect_llvm((_WORDS,))}
    define void @{name}(ptr %words) {{
        %result = alloca ptr
        %error = alloca ptr
        call i32 @"{compiled.overloads[_WORDS,].fndesc.mangled_name}"(ptr %result, ptr %error, ptr %words)
        ret void
    }}"""


def _primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits IR callable from kernels, which leave out its first argument."""

    def register(emit: Callable[..., Any]) -> Any:
        @type_callable(emit)
        def typing(context: Any) -> Any:
            return _typer(result, len(parameters))

        @lower_builtin(emit, *[types.Any] * len(parameters))
        def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(values, signature.args, parameters, strict=True)
            value = emit(builder, *(_cast(context, builder, *argument) for argument in given))
            return context.get_dummy_value() if value is None else value

        return emit

    return register


def _typer(result: Any, count: int) -> Any:
    """Numba reads the parameters from the function's signature."""
    return (
        lambda: result,
        lambda a: result,
        lambda a, b: result,
        lambda a, b, c: result,
        lambda a, b, c, d: result,
    )[count]


def _cast(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted != _VECTOR or given == _VECTOR:
        return context.cast(builder, value, given, wanted)
    number = context.cast(builder, value, given, types.float32)
    return _shuffle(builder, builder.insert_element(_FLOATS(ir.Undefined), number, _I32(0)), [0] * LANES)


def _shuffle(builder: Any, x: Any, lanes: Any, other: Any = None) -> Any:
    return builder.shuffle_vector(x, x if other is None else other, _INTS([_I32(lane) for lane in lanes]))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _all(number: float, kind: Any = _FLOATS) -> Any:
    return kind([kind.element(number)] * LANES)


def _at(builder: Any, pointer: Any, offset: Any, kind: Any = _FLOATS) -> Any:
    first = builder.gep(builder.bitcast(pointer, kind.element.as_pointer()), [offset])
    return builder.bitcast(first, kind.as_pointer())


def _widen(builder: Any, bfloat16: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bfloat16, _INTS), _all(16, _INTS)), _FLOATS)


def _arithmetic(instruction: str, *operators: Any) -> None:
    def typing(context: Any) -> Any:
        return lambda a, b: _VECTOR if _VECTOR in (a, b) else None

    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = (_cast(context, builder, *x, _VECTOR) for x in zip(values, signature.args, strict=True))
        return getattr(builder, instruction)(a, b, flags=["contract"])

    for symbol in operators:
        type_callable(symbol)(typing)
        for pair in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
            lower_builtin(symbol, *pair)(lowering)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv, operator.itruediv)


@_primitive(_POINTER, types.int64)
def floats(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _F32.as_pointer())


@_primitive(_POINTER, types.int64)
def scratch(builder: Any, vectors: Any) -> Any:
    """Uninitialised stack space for a constant number of vectors. Call it outside any loop."""
    return builder.bitcast(builder.alloca(_FLOATS, vectors), _F32.as_pointer())


@_primitive(_WORDS, types.int64)
def integers(builder: Any, count: Any) -> Any:
    """Like `scratch`, for integers."""
    return builder.alloca(_I64, count)


@_primitive(types.int64, _WORDS)
def next_task(builder: Any, words: Any) -> Any:
    """0, 1, 2 and so on, each given to one thread."""
    return builder.atomic_rmw("add", words, _I64(1), "monotonic")


@_primitive(types.int64, types.int64, types.int64, types.int64)
def clip(builder: Any, value: Any, low: Any, high: Any) -> Any:
    """Numba's own min and max are compiled anew in every process."""
    return _call(builder, "llvm.smax.i64", _I64, _call(builder, "llvm.smin.i64", _I64, value, high), low)


@_primitive(types.none)
def rolled(builder: Any) -> None:
    """Keep LLVM from copying the loops around this call, which costs compile time and registers."""
    _call(builder, "llvm.sideeffect", ir.VoidType()).attributes = ir.FunctionAttributes(["noduplicate"])


@_primitive(_VECTOR, _VECTOR)
def splat(builder: Any, number: Any) -> Any:
    return number


@_primitive(_VECTOR, _POINTER, types.int64)
def load(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.load(_at(builder, pointer, offset), align=4)


@_primitive(types.none, _POINTER, types.int64, _VECTOR)
def store(builder: Any, pointer: Any, offset: Any, x: Any) -> None:
    builder.store(x, _at(builder, pointer, offset), align=4)


@_primitive(types.none, _POINTER, types.int64, _VECTOR)
def accumulate(builder: Any, pointer: Any, offset: Any, x: Any) -> None:
    store(builder, pointer, offset, builder.fadd(load(builder, pointer, offset), x, flags=["contract"]))


@_primitive(_VECTOR, _POINTER, types.int64)
def load_bfloat16(builder: Any, pointer: Any, offset: Any) -> Any:
    return _widen(builder, builder.load(_at(builder, pointer, offset, _SHORTS), align=2))


@_primitive(types.none, _POINTER, types.int64, _VECTOR)
def store_bfloat16(builder: Any, pointer: Any, offset: Any, x: Any) -> None:
    """Rounds to the nearest value, ties to even."""
    bits = builder.bitcast(x, _INTS)
    odd = builder.and_(builder.lshr(bits, _all(16, _INTS)), _all(1, _INTS))
    rounded = builder.lshr(builder.add(builder.add(bits, odd), _all(0x7FFF, _INTS)), _all(16, _INTS))
    rounded = builder.select(builder.fcmp_unordered("uno", x, x), _all(0x7FC0, _INTS), rounded)
    builder.store(builder.trunc(rounded, _SHORTS), _at(builder, pointer, offset, _SHORTS), align=2)


@_primitive(_VECTOR, _POINTER, types.int64, types.int64, types.boolean)
def load_some(builder: Any, pointer: Any, offset: Any, count: Any, bfloat16: Any) -> Any:
    """Touches only the first `count` values; the other lanes are zero."""
    counts = builder.insert_element(_INTS(ir.Undefined), builder.trunc(count, _I32), _I32(0))
    mask = builder.icmp_signed("<", _INTS([*map(_I32, range(LANES))]), _shuffle(builder, counts, [0] * LANES))
    loaded = []
    for kind, suffix, wanted in (_FLOATS, "f32", builder.not_(bfloat16)), (_SHORTS, "i16", bfloat16):
        lanes = builder.select(wanted, mask, mask.type(None))
        arguments = _at(builder, pointer, offset, kind), _I32(2), lanes, kind(None)
        loaded.append(_call(builder, f"llvm.masked.load.v{LANES}{suffix}.p0", kind, *arguments))
    return builder.select(bfloat16, _widen(builder, loaded[1]), loaded[0])


@_primitive(types.none, _POINTER, types.int64)
def prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    address = builder.gep(pointer, [offset])
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


@_primitive(types.float32, _VECTOR)
def total(builder: Any, x: Any) -> Any:
    """The sum of the lanes."""
    for half in (8, 4, 2, 1):
        x = builder.fadd(x, _shuffle(builder, x, [lane ^ half for lane in range(LANES)]))
    return builder.extract_element(x, _I32(0))


@_primitive(_VECTOR, _POINTER, types.int64)
def totals(builder: Any, pointer: Any, offset: Any) -> Any:
    """Lane i is the sum of the i-th of 16 consecutive vectors; cheaper than 16 calls of `total`."""
    rows = [load(builder, pointer, builder.add(offset, _I64(row * LANES))) for row in range(LANES)]
    even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [builder.fadd(_shuffle(builder, a, even, b), _shuffle(builder, a, odd, b)) for a, b in pairs]
    return rows[0]


@_primitive(_VECTOR, _VECTOR, _VECTOR)
def maximum(builder: Any, x: Any, floor: Any) -> Any:
    """NaN in `x` stays NaN."""
    return builder.select(builder.fcmp_ordered(">", floor, x), floor, x)


@_primitive(_VECTOR, _VECTOR, _VECTOR)
def where_positive(builder: Any, gate: Any, x: Any) -> Any:
    """`x` in the lanes where `gate` is above zero, and zero in the others."""
    return builder.select(builder.fcmp_ordered(">", gate, _all(0)), x, _all(0))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    value = _all(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = _multiply_add(builder, value, x, _all(coefficient))
    return value


def _exp2(builder: Any, x: Any, fit: tuple[float, ...]) -> Any:
    if _AVX512:
        every, current_rounding = _I16(-1), _I32(4)
        name = "llvm.x86.avx512.mask.{}.ps.512".format
        whole = _call(builder, name("rndscale"), _FLOATS, x, _I32(8), x, every, current_rounding)
        power = _polynomial(builder, builder.fsub(x, whole), (1.0, *fit))
        return _call(builder, name("scalef"), _FLOATS, power, whole, power, every, current_rounding)
    x = maximum(builder, x, _all(-127))
    x = builder.select(builder.fcmp_ordered(">", x, _all(128)), _all(128), x)
    # Adding 1.5 * 2**23 rounds x and leaves it, with the exponent's bias, in the lowest bits.
    shift = _all(1.5 * 2**23 + 127)
    shifted = builder.fadd(x, shift)
    power = _polynomial(builder, builder.fsub(x, builder.fsub(shifted, shift)), (1.0, *fit))
    scale = builder.shl(builder.bitcast(shifted, _INTS), _all(23, _INTS))
    return builder.fmul(power, builder.bitcast(scale, _FLOATS))


@_primitive(_VECTOR, _VECTOR)
def exp2(builder: Any, x: Any) -> Any:
    return _exp2(builder, x, EXP2)


@_primitive(_VECTOR, _VECTOR)
def rough_exp2(builder: Any, x: Any) -> Any:
    """Accurate enough for a result in bfloat16."""
    return _exp2(builder, x, ROUGH_EXP2)


@_primitive(_VECTOR, _VECTOR)
def softplus(builder: Any, x: Any) -> Any:
    size = _call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, x)
    small = exp2(builder, builder.fmul(size, _all(-LOG2_E)))
    return _multiply_add(builder, small, _polynomial(builder, small, LOG1P), maximum(builder, x, _all(0)))


@_primitive(types.int32)
def flush_denormals(builder: Any) -> Any:
    """Decaying states pass through denormals, which are slow on x86. Returns the mode to restore."""
    if not _X86:
        return _I32(0)
    slot = cgutils.alloca_once(builder, _I32)
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    mode = builder.load(slot)
    restore_denormals(builder, builder.or_(mode, _I32(0x8040)))
    return mode


@_primitive(types.none, types.int32)
def restore_denormals(builder: Any, mode: Any) -> None:
    if _X86:
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, mode))


@_primitive(types.float32, types.float32)
def sqrt(builder: Any, number: Any) -> Any:
    return _call(builder, "llvm.sqrt.f32", _F32, number)
