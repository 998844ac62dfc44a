"""Notices when something that a traced function reads from outside its arguments has changed.

The function's bytecode names each global, closure variable and attribute that it reads; helpers and
containers are followed. What cannot be followed (an array, a random generator) counts as always changed.
"""

import builtins
import dis
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from dlbridge._dtype import DType
from dlbridge.kernels.runtime._dispatch import Op

_VALUES = (bool, int, float, complex, str, bytes, range, np.number, np.bool_)
_IMMUTABLE = (*_VALUES, type(None), type(...), enum.Enum, DType, np.dtype, np.ufunc)
_PURE_MODULES = ("dlbridge", "math", "cmath", "operator", "_operator")
_IMPURE_BUILTINS = ("__import__", "eval", "exec", "globals", "input", "open", "super")


class _UntraceableError(Exception):
    pass


class Captures:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Each way of reading something, and what it gave. None if the function must be traced at each call.
        self.reads: list[tuple[Callable[[], object], object]] | None = None
        self._visited: dict[int, object] = {}

    def unchanged(self) -> bool:
        """After a False answer, which precedes a new trace, changes count from now."""
        if self.reads is not None:
            try:
                for read, seen in self.reads:
                    if (current := read()) is not seen and not _equal(current, seen):
                        break
                else:
                    return True
            except Exception:  # deleted since: the trace will report it, if it matters
                pass
        self.reads, self._visited = [], {}
        self.add(self._function)
        return False

    def add(self, value: object) -> None:
        """Watch everything that code could read through `value`."""
        try:
            self._watch(value)
        except _UntraceableError:
            self.reads = None

    def _read(self, read: Callable[[], Any]) -> Any:
        if self.reads is None:
            raise _UntraceableError
        try:
            value = read()
        except Exception:
            raise _UntraceableError from None
        self.reads.append((read, value))
        return value

    def _watch(self, value: Any) -> None:
        if _is_fixed(value) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        parts: Sequence[object] = ()
        if isinstance(value, FunctionType | MethodType):
            self._watch_code(value)
        elif isinstance(value, Op):
            parts = [getattr(value.definition, "function", None)]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, tuple | frozenset):
            parts = list(value)
        elif type(value) in (list, set):
            parts = self._read(functools.partial(tuple, value))
        elif type(value) is dict:
            parts = self._read(lambda: (*value, *value.values()))
        else:
            raise _UntraceableError
        for part in parts:
            self._watch(part)

    def _watch_code(self, callee: FunctionType | MethodType) -> None:
        function = callee.__func__ if isinstance(callee, MethodType) else callee
        if not isinstance(function, FunctionType):
            raise _UntraceableError
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, attributes in dict.fromkeys(_loads(code)):
            if is_global:
                if name in function.__globals__ or name in _IMPURE_BUILTINS or not hasattr(builtins, name):
                    self._follow(
                        self._read(functools.partial(function.__globals__.__getitem__, name)), attributes
                    )
            elif name in cells:
                self._follow(self._read(functools.partial(getattr, cells[name], "cell_contents")), attributes)
            elif isinstance(callee, MethodType) and name == code.co_varnames[0]:
                self._follow(callee.__self__, attributes)
        self._watch((function.__defaults__, function.__kwdefaults__, vars(function) or None))

    def _follow(self, value: object, attributes: Sequence[str]) -> None:
        """Watch value.a.b, which is all that this expression can read of `value`."""
        for attribute in attributes:
            if type(value) is list and attribute == "append":
                return
            if _is_fixed(value) or type(value) in (list, set, dict):
                break
            value = self._read(functools.partial(getattr, value, attribute))
        self._watch(value)


def _is_fixed(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _PURE_MODULES
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ in _PURE_MODULES
    if isinstance(value, type):
        return value.__module__ == "builtins" or issubclass(value, np.generic)
    # The last covers the frameworks' own dtype objects.
    return isinstance(value, _IMMUTABLE) or type(value).__name__.lower() == "dtype"


def _equal(current: Any, seen: Any) -> bool:
    """For what is made anew at each read: a computed number, a bound method, a container's contents."""
    if current is seen or type(current) is not type(seen):
        return current is seen
    if isinstance(current, tuple):
        return len(current) == len(seen) and all(map(_equal, current, seen))
    if isinstance(current, MethodType):
        return bool(current == seen)
    return isinstance(current, _VALUES) and repr(current) == repr(seen)  # tells 0.0 from -0.0


def _loads(code: CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
    """Each variable read, in nested code too: whether it is global, its name, and the attributes taken."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        opname, argument = instruction.opname, instruction.argval
        if opname == "IMPORT_NAME":
            raise _UntraceableError
        is_global = opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global or "LOAD_FAST" in opname or "DEREF" in opname:
            attributes = []
            for following in instructions[position + 1 :]:
                if following.opname not in ("LOAD_ATTR", "LOAD_METHOD") or following.is_jump_target:
                    break
                attributes.append(following.argval)
            *earlier, last = argument if isinstance(argument, tuple) else (argument,)  # 3.13 pairs loads
            yield from ((is_global, name, ()) for name in earlier)
            yield is_global, last, tuple(attributes)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loads(constant)
