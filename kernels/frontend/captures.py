"""What a traced function reads from outside its arguments, so that a change to it is noticed.

The function's bytecode names each global, closure variable and attribute that it reads; helpers and
containers are followed. What cannot be shown to be fixed (an array, a random generator) is taken to change
at every call.
"""

import builtins
import dataclasses
import enum
import functools
import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from dlbridge._device import Device
from dlbridge._dtype import DType, as_dtype
from dlbridge.kernels.frontend import numpy_names
from dlbridge.kernels.frontend.bytecode import Scope, scan
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime._replay import reads_hold
from dlbridge.kernels.runtime.plan import Read
from dlbridge.registry import plain_value_modules

_VALUES = (bool, int, float, complex, str, bytes, range, type(None), type(...))
_CONTAINERS = (list, set, dict)
_PURE_MODULES = ("math", "cmath", "operator", "_operator", "numbers")
_IMPURE_BUILTINS = ("__import__", "eval", "exec", "globals", "input", "open", "super")
# What namedtuple, dataclass and Enum write into a class, which looks at the fields alone.
_RECORD_METHODS = """__new__ __init__ __post_init__ __repr__ __eq__ __hash__ __lt__ __le__ __gt__ __ge__
    __setattr__ __delattr__ __getnewargs__ __getstate__ __setstate__ __replace__ __annotate_func__ _make
    _replace _asdict _fields _field_defaults _generate_next_value_""".split()  # noqa: SIM905
# Once in doubt, only so many more functions are searched for the classes and dtypes that they name.
_SEARCHED_IN_DOUBT = 8


class Captures:
    """Made just before a trace, and closed just after it. It then never changes, so threads may share it.

    doubt: why the trace holds for one call only, if so. `reads` is then None.
    followed: the reads that could be followed, in doubt or not.
    array_class: the name of an array type that the function mentions, which no stand-in would be.
    uses_type, names_a_number_class: whether it mentions `type`, and one of Python's number types.
    """

    def __init__(self, *roots: object) -> None:
        self.doubt: str | None = None
        self.array_class: str | None = None
        self.uses_type = self.names_a_number_class = False
        self._uses_identity = self._names_numpys_dtypes = self._asks_numpys_dtype = False
        self.followed: list[Read] = []
        self._dtypes: dict[DType, object] = {}
        self._pending, self._searches_left = deque(roots), _SEARCHED_IN_DOUBT
        visited = {}
        while self._pending or self._has_more():
            value = self._pending.popleft()
            # Each read of a method makes a new object, and a method may name itself.
            key = (id(value.__func__), id(value.__self__)) if type(value) is MethodType else id(value)
            if key not in visited:
                visited[key] = value
                self._watch(value)

    def spell_dtype(self, dtype: DType) -> object:
        """A DType equals the frameworks' own, but is not they. So a function that could tell gets theirs."""
        if self._uses_identity and dtype in self._dtypes and not self._asks_numpys_dtype:
            return self._dtypes[dtype]
        wants_numpys = self._asks_numpys_dtype or (self._uses_identity and self._names_numpys_dtypes)
        return dtype.numpy if wants_numpys else dtype

    @property
    def reads(self) -> list[Read] | None:
        return None if self.doubt else self.followed

    @property
    def are_only_code(self) -> bool:
        """Whether nothing but functions and modules is read, so that no value is expected to change."""
        kinds = (CodeType, ModuleType, NoneType)
        return not self.doubt and all(callable(seen) or isinstance(seen, kinds) for *_, seen in self.followed)

    def close(self) -> None:
        if not (self.doubt or self.unchanged()):
            self.doubt = "something that it reads changed while it was traced"

    def unchanged(self) -> bool:
        return not self.doubt and self.reads_hold()

    def reads_hold(self) -> bool:
        """Whether all that could be followed is as it was."""
        return reads_hold(self.followed, is_unchanged)

    def _cannot_follow(self, what: str) -> None:
        self.doubt = self.doubt or f"it uses {what}, which may change unseen"

    def _read(self, read: Callable[[Any, Any], Any], owner: object, key: object = None) -> Any:
        try:
            value = read(owner, key)
        except Exception:
            self._cannot_follow(f"a missing {key}")
            return None
        self.followed.append((read, owner, key, value))
        return value

    def _watch(self, value: Any) -> None:
        """Watch everything that code could read through `value`."""
        kind = type(value)
        self.names_a_number_class |= any(value is each for each in (bool, int, float, complex))
        if value is np.dtype or isinstance(value, np.dtype):
            self._names_numpys_dtypes = True
        elif (dtype := _foreign_dtype(value)) is not None:
            self._dtypes.setdefault(dtype, value)
        elif kind is FunctionType or (kind is MethodType and type(value.__func__) is FunctionType):
            self._watch_code(value)
        elif kind is Op:
            self._pending.append(getattr(value.definition, "function", None))
        elif kind is functools.partial:
            self._pending += value.func, value.args, value.keywords
        elif kind in _CONTAINERS:
            self._uses_identity |= kind is not list and any(type(key) is not str for key in value)
            self._pending += self._read(contents, value)
        elif kind is slice:
            self._pending += value.start, value.stop, value.step
        elif isinstance(value, tuple | frozenset) and _has_no_code(kind):
            self._uses_identity |= isinstance(value, frozenset)
            self._pending += value
            self._pending.append(getattr(value, "__dict__", None))
        elif dataclasses.is_dataclass(kind) and _has_no_code(kind):
            self._pending += [self._read(getattr, value, field.name) for field in dataclasses.fields(kind)]
            self._pending.append(getattr(value, "__dict__", None))
        elif isinstance(value, enum.Enum) and _has_no_code(kind):
            own = [name for name in vars(value) if not name.endswith("_")]
            self._pending += [value.value, *(self._read(getattr, value, name) for name in own)]
        elif not _is_fixed(value):
            if isinstance(value, type) and hasattr(value, "shape") and hasattr(value, "dtype"):
                self.array_class = value.__name__
            self._cannot_follow(f"a {kind.__name__}" if kind is not type else f"the class {value.__name__}")
            self._watch_object(value)

    def _watch_object(self, value: Any) -> None:
        """One that leaves doubt, however far it is followed."""

    def _watch_appending(self, items: list[Any]) -> None:
        """That reads nothing."""

    def _is_watched_whole(self, value: object) -> bool:
        return type(value) in (*_VALUES, *_CONTAINERS, tuple, frozenset)

    def _has_more(self) -> bool:
        """Whether anything is pending, once all that was has been watched."""
        return False

    def _has_searched_enough(self, function: Any) -> bool:
        self._searches_left -= self.doubt is not None
        return self._searches_left < 0

    def _watch_code(self, callee: Any) -> None:
        function = callee.__func__ if type(callee) is MethodType else callee
        if self._has_searched_enough(function):
            return
        code = self._read(getattr, function, "__code__")
        found = scan(code)
        self._uses_identity |= found.compares_identity
        self._asks_numpys_dtype |= found.asks_numpys_dtype
        if found.imports:
            self._cannot_follow("an import statement")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for scope, name, attributes in found.loads:
            if scope is Scope.GLOBAL:
                self._follow(self._read_global(function, name), attributes)
            elif name in cells:
                self._follow(self._read(getattr, cells[name], "cell_contents"), attributes)
            elif callee is not function and name == code.co_varnames[0]:
                self._follow(callee.__self__, attributes)
        self._pending += [self._read(getattr, function, name) for name in ("__defaults__", "__kwdefaults__")]
        self._pending.append(vars(function) or None)

    def _read_global(self, function: Any, name: str) -> Any:
        value = self._read(dict.get, function.__globals__, name)
        if name in function.__globals__:
            return value
        self.uses_type |= name == "type"
        if name in _IMPURE_BUILTINS:
            self._cannot_follow(f"{name}()")
        return self._read(dict.get, function.__builtins__, name)

    def _follow(self, value: object, attributes: Sequence[str]) -> None:
        """Watch value.a.b, which is all that this expression can read of `value`."""
        for attribute in attributes:
            if type(value) is list and attribute == "append":
                return self._watch_appending(value)
            if self._is_watched_whole(value):
                break
            if type(value) is ModuleType and vars(value).get(attribute) is not None:
                value = self._read(dict.get, vars(value), attribute)
            else:
                value = self._read(getattr, value, attribute)
        self._pending.append(value)


def contents(container: Any, _: object) -> tuple[object, ...]:
    is_mapping = type(container) is dict or (type(container) is not list and isinstance(container, Mapping))
    return (*container, *container.values()) if is_mapping else tuple(container)


def _foreign_dtype(value: object) -> DType | None:
    is_scalar_class = isinstance(value, type) and issubclass(value, np.generic)
    is_named_so = type(value).__name__.lower().endswith(("dtype", "scalarmeta"))
    if type(value) is DType or not (is_scalar_class or is_named_so):
        return None
    try:
        return as_dtype(value)
    except TypeError:
        return None


def _has_no_code(kind: type) -> bool:
    """Whether nothing of this class runs users' Python code, or holds a value that could be replaced."""
    fields = getattr(kind, "__dataclass_fields__", getattr(kind, "__members__", ()))
    return all(
        name in _RECORD_METHODS
        or name in fields
        or type(member).__name__ in ("_tuplegetter", "member_descriptor", "getset_descriptor")
        or (
            name.startswith("_")
            and name.endswith("_")
            and not isinstance(member, FunctionType | property | classmethod | staticmethod)
        )
        for base in kind.__mro__
        if base.__module__ not in ("builtins", "enum", *plain_value_modules())
        for name, member in vars(base).items()
    )


def _is_fixed(value: object) -> bool:
    if type(value) in (*_VALUES, DType, Device) or isinstance(value, np.number | np.bool_):
        return True
    if isinstance(value, ModuleType):
        return value.__name__ in (*_PURE_MODULES, "dlbridge")
    module = getattr(value, "__module__", None)
    if isinstance(value, BuiltinFunctionType):
        name = value.__name__
        return module in _PURE_MODULES or (
            getattr(builtins, name, None) is value and name not in _IMPURE_BUILTINS
        )
    if isinstance(value, type):
        return module in ("builtins", "numbers") or issubclass(value, np.generic)
    return module == "dlbridge.views" or type(value).__name__ == "device" or numpy_names.is_fusable(value)


def is_unchanged(current: Any, seen: Any) -> bool:
    """For what is made anew at each read: a computed number, a bound method, a container's contents."""
    if current is seen or type(current) is not type(seen):
        return current is seen
    if isinstance(current, tuple):
        return len(current) == len(seen) and (
            all(map(operator.is_, current, seen)) or all(map(is_unchanged, current, seen))
        )
    if isinstance(current, MethodType | bytes):
        return bool(current == seen)
    is_value = type(current) in _VALUES or isinstance(current, np.generic)
    return is_value and repr(current) == repr(seen)  # tells 0.0 from -0.0
