"""`fuse`, and the values that it traces a function with."""

import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

from ulpine import _native

Axis = int | Sequence[int] | None

_PACKAGE = os.path.dirname(__file__) + os.sep
_SEQUENCES = (tuple, list)


def place() -> str:
    """The line of the user's that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        # One of our own functions is being traced, so the call itself is the place.
        frame = None if frame.f_code is Fused._trace.__code__ else frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""


def axes_of(axis: Axis) -> tuple[int, ...] | None:
    if axis is None:
        return None
    return tuple(map(operator.index, axis)) if isinstance(axis, _SEQUENCES) else (operator.index(axis),)  # type: ignore[arg-type]


def type_name(dtype: Any) -> str:
    """NumPy's name for a type given as any library gives it."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    name = {"float": "float64", "int": "int64", "bool_": "bool"}.get(name, name)
    # Only a cast has one of these prefixes, so anything else is left for the native module to refuse as a type.
    return name if name.startswith(("bool", "int", "uint", "float", "bfloat")) else f"<{name}>"


def _operator(name: str, *, reflected: bool = False) -> Callable[..., "Traced"]:
    def method(*operands: object) -> "Traced":
        return Traced(name, operands[::-1] if reflected else operands, place())

    return method


def _both(name: str) -> tuple[Callable[..., "Traced"], Callable[..., "Traced"]]:
    return _operator(name), _operator(name, reflected=True)


def _reduction(name: str) -> Callable[..., "Traced"]:
    def method(self: "Traced", axis: Axis = None, *, keepdims: bool = False) -> "Traced":
        return Traced(name, (self,), place(), axes_of(axis), keepdims)

    return method


class Traced(_native.Node):
    """Stands for an array while `fuse` records a function. It has NumPy's operators, and no values or shape."""

    __slots__ = ()

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __matmul__, __rmatmul__ = _both("matmul")
    __truediv__, __rtruediv__ = _both("divide")
    __floordiv__, __rfloordiv__ = _both("floor_divide")
    __mod__, __rmod__ = _both("remainder")
    __pow__, __rpow__ = _both("pow")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __lshift__, __rlshift__ = _both("left_shift")
    __rshift__, __rrshift__ = _both("right_shift")
    __lt__, __gt__ = _both("less")
    __le__, __ge__ = _both("less_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __invert__, __abs__ = _operator("negative"), _operator("invert"), _operator("abs")
    __hash__ = None  # type: ignore[assignment]

    sum, mean, var = _reduction("sum"), _reduction("mean"), _reduction("var")
    min, max = _reduction("min"), _reduction("max")
    argmin, argmax, cumsum = _reduction("argmin"), _reduction("argmax"), _reduction("cumsum")

    def __pos__(self) -> "Traced":
        return self

    def astype(self, dtype: Any) -> "Traced":
        """The same values converted to `dtype`."""
        return Traced(type_name(dtype), (self,), place())

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value cannot decide an `if`, `while`, `and`, `or` or `not`, since it stands for every element "
            "of every call; use ulpine.where, ulpine.maximum, `&` or `|`"
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a traced value has no elements or shape to look at; use Ulpine's functions on it, index before the call, "
            "and give axes as constants"
        )

    __index__ = __int__ = __float__ = __len__ = __iter__ = __getitem__ = __array__ = _refuse

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: object, **options: object) -> Any:
        is_known = ufunc.__name__ == "matmul" or _native.meaning_of(ufunc.__name__)
        return (
            Traced(ufunc.__name__, operands, place())
            if is_known and method == "__call__" and not options
            else NotImplemented
        )

    def __array_function__(self, function: Any, types: object, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = function.__name__
        if name in ("where", "clip", "round") and not options:
            return Traced(name, args, place())
        is_reduction = name in ("sum", "mean", "var", "min", "max", "argmin", "argmax", "cumsum")
        return getattr(Traced, name)(*args, **options) if is_reduction else NotImplemented


def _names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [named[index] if index < len(named) else f"args[{index}]" for index in range(count)]


class Fused(_native.Programs):
    """A function that runs in as few passes over memory as it can. See `fuse`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"`function` is a {type(function).__name__}; expected a function")
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def _trace(self, count: int, keywords: tuple[str, ...]) -> _native.Program:
        names = [*_names(self._function, count), *keywords]
        inputs = [Traced("input", (index,)) for index in range(len(names))]
        result = self._function(*inputs[:count], **dict(zip(keywords, inputs[count:], strict=True)))
        if result is None:
            raise TypeError("the fused function returned nothing; expected its results (`out=` updates in place)")
        several = isinstance(result, tuple | list)
        return _native.Program(names, result if several else [result], several)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # One that has taken its function's name, as a decorator does, is found by that name.
        name = getattr(self, "__qualname__", "")
        return name if getattr(sys.modules.get(self.__module__), name, None) is self else (Fused, (self._function,))

    def __repr__(self) -> str:
        return f"<ulpine.Fused {getattr(self._function, '__qualname__', self._function)}>"


def fuse(function: Callable[..., Any]) -> Fused:
    """`function` of arrays and numbers, as one kernel where its shapes allow.

    It is traced at the first call, so it may use operators and Ulpine's functions, but not branch on its arguments.
    It returns one result or a tuple. A call also takes `out=` (an array, or a tuple; an input may be updated in place),
    `determinism=`, `precision=` for `@`, and `device=` for host arrays.
    """
    return Fused(function)
