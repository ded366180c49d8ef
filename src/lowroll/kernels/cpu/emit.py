"""Explicit vectors for Numba: write LLVM IR with Python's operators, and call it from a kernel.

A function marked `@operation` runs while a kernel is being compiled. Its arguments are `Value`s,
and whatever it does with them is emitted in place of the call. Operations may call each other.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
"""A vector's width on every host. LLVM maps it onto one, two or four registers, so the order of
each sum, and with it every bit of a result, is the same everywhere."""

CACHE_LINE = 64

F16, F32 = ir.HalfType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class _VectorType(types.Type):
    """Numba's type for LANES fp32 values."""


VECTOR = _VectorType("lowroll.vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(F32, LANES))


def _binary(on_floats: str, on_integers: str) -> Callable[["Value", "Value | float"], "Value"]:
    """Make an arithmetic operator from the names of LLVM's instructions for it."""

    def method(self: "Value", other: "Value | float") -> "Value":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.wrap(instruction(self.ir, self.like(other).ir))

    return method


def _comparison(symbol: str) -> Callable[["Value", "Value | float"], "Value"]:
    def method(self: "Value", other: "Value | float") -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.wrap(compare(symbol, self.ir, self.like(other).ir))

    return method


@dataclass(frozen=True)
class Value:
    """A scalar, vector or pointer in the function being compiled. Integers are signed."""

    context: Any
    builder: Any
    ir: Any

    __add__, __sub__ = _binary("fadd", "add"), _binary("fsub", "sub")
    __mul__, __truediv__ = _binary("fmul", "mul"), _binary("fdiv", "sdiv")
    __floordiv__ = _binary("", "sdiv")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    @property
    def element(self) -> Any:
        return getattr(self.ir.type, "element", self.ir.type)

    @property
    def lanes(self) -> int:
        return self.ir.type.count

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32)

    def wrap(self, value: Any) -> "Value":
        return Value(self.context, self.builder, value)

    def like(self, other: "Value | float | list[int]") -> "Value":
        """Make a Python number a constant of this value's type. A `Value` passes through."""
        return other if isinstance(other, Value) else self.wrap(ir.Constant(self.ir.type, other))

    def ceil_div(self, other: "Value | int") -> "Value":
        """Divide an integer that is not negative, rounding up."""
        return (self + other - 1) / other

    def lane(self, index: int) -> "Value":
        return self.wrap(self.builder.extract_element(self.ir, I32(index)))

    def constant(self, element: Any, number: float | list[float]) -> "Value":
        """Make a vector of these numbers, or with the same number in every lane."""
        return self.wrap(ir.Constant(ir.VectorType(element, LANES), number))

    def convert(self, instruction: str, element: Any) -> "Value":
        """Apply an LLVM conversion, such as `sext`, `trunc` or `bitcast`, to each lane."""
        count = getattr(self.ir.type, "count", None)
        target = ir.VectorType(element, count) if count else element
        return self.wrap(getattr(self.builder, instruction)(self.ir, target))

    def shuffle(self, lanes: list[int], other: "Value | None" = None) -> "Value":
        """Pick lanes; those of `other` are numbered after this value's."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self.wrap(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def broadcast(self) -> "Value":
        """Repeat a scalar in every lane."""
        empty = ir.Constant(ir.VectorType(self.ir.type, LANES), ir.Undefined)
        return self.wrap(self.builder.insert_element(empty, self.ir, I32(0))).shuffle([0] * LANES)

    def select(self, chosen: "Value", otherwise: "Value | float") -> "Value":
        """Choose lane by lane, with this value as the condition."""
        return self.wrap(self.builder.select(self.ir, chosen.ir, chosen.like(otherwise).ir))

    def call(self, name: str, result: Any, *others: Any) -> "Value":
        """Call an LLVM intrinsic with this value as its first argument."""
        arguments = [self.ir, *others]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.wrap(self.builder.call(function, arguments))

    def call_address(self, *arguments: "Value") -> None:
        """Call the function at this address. It returns nothing."""
        signature = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
        function = self.builder.inttoptr(self.ir, signature.as_pointer())
        self.builder.call(function, [argument.ir for argument in arguments])

    def fma(self, factor: "Value | float", addend: "Value | float") -> "Value":
        others = self.like(factor).ir, self.like(addend).ir
        return self.call(f"llvm.fma.v{self.lanes}f32", self.ir.type, *others)

    def reinterpret(self, element: Any) -> "Value":
        """View the same bits as a vector of narrower or wider integers."""
        count = self.ir.type.count * self.element.width // element.width
        return self.wrap(self.builder.bitcast(self.ir, ir.VectorType(element, count)))

    def parts(self) -> list["Value"]:
        """Unpack a tuple."""
        return [self.wrap(self.builder.extract_value(self.ir, i)) for i in range(len(self.ir.type))]

    def pointer(self) -> "Value":
        """Convert an integer to a pointer."""
        return self.wrap(self.builder.inttoptr(self.ir, I8.as_pointer()))

    def address(self) -> "Value":
        """Convert a pointer to an integer. An integer passes through."""
        return self if self.ir.type == I64 else self.wrap(self.builder.ptrtoint(self.ir, I64))

    def stack(self, element: Any, count: int) -> "Value":
        """Allocate stack memory that lasts until the function returns, aligned to a cache line."""
        with self.builder.goto_entry_block():
            buffer = self.builder.alloca(ir.ArrayType(element, count))
        buffer.align = CACHE_LINE
        return self.wrap(buffer).at(0, element)

    def fence(self) -> None:
        """Make the compiler forget what memory holds. It costs no instruction."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def at(self, index: "Value | int", element: Any) -> "Value":
        """Return the address of element `index`, reading this pointer as an array of `element`."""
        start = self.builder.bitcast(self.ir, element.as_pointer())
        offset = index.ir if isinstance(index, Value) else I64(index)
        return self.wrap(self.builder.gep(start, [offset], inbounds=True))

    def read(self, kind: Any) -> "Value":
        return self.wrap(self.builder.load(self.at(0, kind).ir, align=1))

    def write(self, value: "Value") -> None:
        self.builder.store(value.ir, self.at(0, value.ir.type).ir, align=1)

    def variable(self) -> "Variable":
        """Make a variable that starts with this value."""
        slot = cgutils.alloca_once(self.builder, self.ir.type)
        self.builder.store(self.ir, slot)
        return Variable(self.wrap(slot))

    @contextmanager
    def times(self) -> Iterator["Value"]:
        """Emit the body as a loop that runs this many times, yielding its counter."""
        with cgutils.for_range(self.builder, self.ir) as loop:
            yield self.wrap(loop.index)

    def when(self) -> Any:
        """Emit the body as a branch taken if this value is true."""
        return self.builder.if_then(self.ir)


@dataclass(frozen=True)
class Variable:
    """A value that a loop or branch changes. LLVM keeps it in registers."""

    slot: Value

    def get(self) -> Value:
        return self.slot.wrap(self.slot.builder.load(self.slot.ir))

    def set(self, value: Value) -> None:
        self.slot.builder.store(value.ir, self.slot.ir)


def has_features(anchor: Value, *names: str) -> bool:
    """Say whether the target CPU has all of these features, by LLVM's names.

    An `anchor`, here and elsewhere, is any value at all. It only leads to the compiler's state.
    """
    *_, features = anchor.context.codegen().magic_tuple()
    return {f"+{name}" for name in names} <= set(features.split(","))


def has_avx512(anchor: Value) -> bool:
    """Say whether the target CPU has 32 registers, each of a whole vector."""
    return has_features(anchor, "avx512bw")


def int16_lanes(anchor: Value) -> int:
    """Return how many 16-bit numbers one register holds."""
    return 2 * LANES if has_avx512(anchor) else LANES


def call_outlined(name: str, emit: Callable[..., None], *arguments: Value) -> None:
    """Emit a function of its own and call it, so that its loop has every register to itself."""
    context, caller = arguments[0].context, arguments[0].builder
    signature = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    function = cgutils.get_or_insert_function(caller.module, signature, f"lowroll.{name}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        emit(*(Value(context, builder, parameter) for parameter in function.args))
        builder.ret_void()
    caller.call(function, [argument.ir for argument in arguments])


def wrap_argument(context: Any, builder: Any, kind: Any, value: Any) -> Value:
    """Wrap an argument. An array becomes a pointer to its data, an integer int64, a float fp32."""
    if isinstance(kind, types.Array):
        value = context.make_array(kind)(context, builder, value).data
    elif isinstance(kind, types.Integer):
        value = context.cast(builder, value, kind, types.int64)
    elif isinstance(kind, types.Float):
        value = context.cast(builder, value, kind, types.float32)
    return Value(context, builder, value)


def operation(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let kernels call an emitting function, which returns a value of the Numba type `result`."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(*arguments: Any) -> Any:
            return result

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(signature.args, arguments, strict=True)
            value = emit(*(wrap_argument(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if value is None else value.ir

        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        type_callable(emit)(lambda context: typer)
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return register


def vector_operator(operator: Callable[[Any, Any], Any]) -> None:
    """Let kernels apply one of Python's arithmetic operators to two vectors."""

    def typer(left: Any, right: Any) -> Any:
        return VECTOR if left == right == VECTOR else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return operator(*(Value(context, builder, value) for value in arguments)).ir

    type_callable(operator)(lambda context: typer)
    lower_builtin(operator, VECTOR, VECTOR)(lower)
