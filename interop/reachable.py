"""What a wrapped function may read from outside, when its framework compiles it with those values fixed.

`Captures` gives up at an object, since a fused function is then traced at each call. That would cost too much
here, so objects are followed too: into their items, and the attributes that any code on the way names.
"""

import argparse
import contextlib
import contextvars
import dataclasses
import functools
import gc
import os
import random
import site
import sys
import threading
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.frontend.bytecode import scan
from dlbridge.kernels.frontend.captures import Captures, contents, is_unchanged
from dlbridge.kernels.runtime.plan import Read

_LARGE, _LARGE_BYTES = 1000, 1 << 20  # more would take long to compare at each call
_MOST_READS = 50_000  # properties can make new objects without end
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_PYTHONS_AND_OURS = frozenset(("dlbridge", *sys.stdlib_module_names))
_STREAMS = (np.random.Generator, np.random.RandomState, random.Random, Iterator)
_STREAM_CLASSES = frozenset(("DataLoader", "DatasetV2", "Distribution", "Generator", "Queue", "SimpleQueue"))
_IMMUTABLE_CLASSES = frozenset(("ArrayImpl", "PRNGKeyArray", "PyTreeDef"))
_COLLECTIONS = (dict, list, set, deque, ChainMap, UserDict, UserList, MappingProxyType, MappingView)
_NAMESPACES = (SimpleNamespace, argparse.Namespace, threading.local)
_CACHED_FUNCTION = type(functools.cache(id))
# These name every attribute, and so are followed only where they may matter.
_CONSTRUCTORS = frozenset(("__new__", "__init__", "__post_init__"))
_UNRELATED = frozenset(("__repr__", "__str__", "__getstate__", "__setstate__", "__init_subclass__"))
# Code that names one of these can read an attribute that it does not name.
_REFLECTION = frozenset(("__dict__", "__getattribute__", "attrgetter", "getattr", "hasattr", "vars"))


class Reachable(Captures):
    """Of a function of the package `library`. The code of that package, and Python's own, is not followed."""

    def __init__(self, *roots: object, library: str) -> None:
        self._unfollowed = {library, *_PYTHONS_AND_OURS}
        self._objects: list[tuple[object, set[str]]] = []  # each with the attributes that are not yet read
        self._members: dict[type, set[str]] = {}  # likewise for classes
        self._listed = 0  # how many of the objects are watched for new attributes
        self._names: set[str] = set()
        self._reflects = False
        self._appended_to: list[tuple[list[Any], int]] = []  # each with its length
        self._installed: list[object] = []  # other packages' objects, which are read last
        self._own_reads: int | None = None  # how many reads came before theirs
        super().__init__(*roots)

    @property
    def can_be_fixed(self) -> bool:
        """Not if it names a random generator, an iterator or the like, or if there is too much to watch."""
        return len(self.followed) <= _MOST_READS and not any(
            _is_stream(type(_owner(each))) for _, owner, _, seen in self.followed for each in (owner, seen)
        )

    def take_back_appended(self, is_unwanted: Callable[[Any], bool]) -> bool:
        """Whether any list has had such an item appended since. It loses all of its new items."""
        spoiled = [(items, length) for items, length in self._appended_to if is_unwanted(items[length:])]
        for items, length in spoiled:
            del items[length:]
        return bool(spoiled)

    def changes(self) -> list[tuple[Read, Any]]:
        """Each read of the program's own state that no longer holds, with what it gives now."""
        found = []
        for each in self.followed[: self._own_reads]:
            read, owner, key, seen = each
            with contextlib.suppress(Exception):  # deleted since
                if not is_unchanged(current := read(owner, key), seen):
                    found.append((each, current))
        return found

    def put_back(self) -> None:
        for each, _ in self.changes():
            with contextlib.suppress(AttributeError):  # a property or a view, which follows its state
                _write(*each)

    def _watch(self, value: Any) -> None:
        kind = type(value)
        if len(self.followed) > _MOST_READS:
            return
        if issubclass(kind, _COLLECTIONS) or value is os.environ:
            items = self._read(contents, value) or ()
            self._pending += items if len(items) <= _LARGE * (1 + issubclass(kind, Mapping)) else ()
            self._watch_object(value)
        elif issubclass(kind, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif kind is weakref.ref or kind is contextvars.ContextVar:
            self._pending.append(self._read(_target, value))
        else:
            super()._watch(value)

    def _watch_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self._watch_class(value, may_construct=True)
        elif kind is np.ndarray:
            if _is_small_array(value):
                self._read(_bytes, value)
        elif hasattr(kind, "__torch_function__") and hasattr(kind, "_version"):
            self._read(getattr, value, "_version")
        elif kind is ModuleType:
            self._objects += [(value, set(vars(value)))] * _is_the_programs(value.__name__)
        elif _is_the_programs(kind.__module__) or kind in _NAMESPACES:
            self._objects.append((value, _plain_attributes(value)))
            self._watch_class(kind, may_construct=False)
            self._pending += value if issubclass(kind, tuple | frozenset) else ()
            if dataclasses.is_dataclass(kind):  # a library reads its fields, as a pytree's
                self._names.update(field.name for field in dataclasses.fields(kind))
        elif kind is BuiltinMethodType:
            self._pending.append(value.__self__)
        elif kind is _CACHED_FUNCTION:  # its cache is not ours to watch, but the objects in it are
            held = (each.values() if type(each) is dict else [each] for each in gc.get_referents(value))
            self._pending += [each for group in held for each in group if not isinstance(each, _COLLECTIONS)]
        else:
            self._watch_installed(value)

    def _watch_installed(self, value: Any) -> None:
        kind = type(value)
        if callable(value):  # a wrapper, such as a custom_vjp with its rules
            self._reflects |= kind.__name__ in _REFLECTION
            own = vars(value) if kind.__dictoffset__ else {}
            self._pending += [self._read(getattr, value, name) for name in own if _is_code(own[name])]
        is_followed = str(kind.__module__).partition(".")[0] not in self._unfollowed
        if is_followed and kind.__name__ not in _IMMUTABLE_CLASSES:
            self._installed.append(value)

    def _watch_class(self, kind: type, may_construct: bool) -> None:
        """Python calls the special methods, which no code names."""
        for base in filter(lambda base: _is_the_programs(base.__module__), kind.__mro__):
            members = vars(base)
            if may_construct:
                self._read_members(base, _CONSTRUCTORS.intersection(members))
            if base not in self._members:
                self._members[base] = set(members) - _CONSTRUCTORS - _UNRELATED
                self._names.update(name for name in self._members[base] if _is_special(name, members[name]))

    def _read_members(self, kind: type, names: Iterable[str]) -> None:
        self._pending += [_function_in(self._read(_member, kind, name)) for name in sorted(names)]

    def _watch_appending(self, items: list[Any]) -> None:
        self._appended_to.append((items, len(items)))

    def _is_watched_whole(self, value: object) -> bool:
        """A transpose or a method is a new object at each read, and would seem to have changed."""
        is_immutable = type(value).__name__ in _IMMUTABLE_CLASSES
        return is_immutable or _is_small_array(value) or super()._is_watched_whole(value)

    def _has_more(self) -> bool:
        """An object that is passed whole may reach any code seen so far."""
        for kind, unread in self._members.items():
            self._read_members(kind, unread & self._names)
            unread -= self._names
        for value, unread in self._objects:
            wanted = unread if self._reflects else unread & self._names
            self._pending += [self._read(getattr, value, name) for name in sorted(wanted)]
            unread -= wanted
        if self._reflects:
            for value, _ in self._objects[self._listed :]:
                self._read(_attribute_names, value)
            self._listed = len(self._objects)
        if self._installed and not self._pending:
            self._read_installed()
        return bool(self._pending)

    def _read_installed(self) -> None:
        """But for a package's own globals, in which it counts calls and the like."""
        self._own_reads = self._own_reads or len(self.followed)
        variables: list[Any] = [each for each in self.followed if each[0] is dict.get]
        skipped = {id(seen) for _, names, _, seen in variables if not _is_the_programs(names.get("__name__"))}
        for value in self._installed:
            for name in () if id(value) in skipped else _stored_names(value):
                self._pending.append(self._read(object.__getattribute__, value, name))
        self._installed.clear()

    def _watch_code(self, callee: Any) -> None:
        function = callee.__func__ if type(callee) is MethodType else callee
        if str(function.__module__).partition(".")[0] in self._unfollowed:
            self._pending += _owner(callee), vars(function).get("__wrapped__")
            return
        self._watch_names(callee, function)
        super()._watch_code(callee)

    def _has_searched_enough(self, function: Any) -> bool:
        return not _is_the_programs(function.__module__) and super()._has_searched_enough(function)

    def _watch_names(self, callee: Any, function: Any) -> None:
        found, is_own = scan(function.__code__), _is_the_programs(function.__globals__.get("__name__"))
        self._names |= found.names
        self._reflects |= is_own and not _REFLECTION.isdisjoint(found.names)
        if "super" in found.names:
            self._pending.append(_owner(callee))
        if is_own and "globals" in found.names:
            self._pending.append(sys.modules.get(function.__module__))
        if is_own and found.imports:
            package = function.__globals__.get("__package__")
            names = (each for name in sorted(found.names) for each in (name, f"{package}.{name}"))
            self._pending += map(sys.modules.get, names)


def _is_the_programs(module: object) -> bool:
    """Whether the module of this name is neither Python's nor an installed package's."""
    package = str(module).partition(".")[0]
    files = (str(getattr(sys.modules.get(name), "__file__", "")) for name in (package, str(module)))
    return package not in _PYTHONS_AND_OURS and not any(file.startswith(_INSTALLED) for file in files)


def _plain_attributes(value: object) -> set[str]:
    """Those that can be read without running code: an object's own, and its class's values and methods."""
    bases = [base for base in reversed(type(value).__mro__) if _is_the_programs(base.__module__)]
    members = {name: each for base in bases for name, each in vars(base).items() if not name.startswith("__")}
    plain = (
        name
        for name, each in members.items()
        if type(each) in (FunctionType, MemberDescriptorType) or not hasattr(type(each), "__get__")
    )
    return {*plain, *_attribute_names(value, None)}


def _attribute_names(value: object, _: object) -> tuple[str, ...]:
    has_own = type(value).__dictoffset__ or type(value) is threading.local
    return tuple(vars(value)) if has_own else ()


def _stored_names(value: object) -> list[str]:
    slots = (
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, each in vars(base).items()
        if type(each) is MemberDescriptorType
    )
    return [*_attribute_names(value, None), *slots]


def _is_stream(kind: type) -> bool:
    """The classes are known by name, as their packages may not be loaded."""
    named = (base for base in kind.__mro__ if base.__name__ in _STREAM_CLASSES)
    return issubclass(kind, _STREAMS) or any(not _is_the_programs(base.__module__) for base in named)


def _is_small_array(value: object) -> bool:
    return type(value) is np.ndarray and value.nbytes <= _LARGE_BYTES and not value.dtype.hasobject


def _bytes(array: NDArray[Any], _: object) -> bytes:
    return array.tobytes()


def _member(kind: type, name: str) -> object:
    return vars(kind)[name]


def _function_in(member: Any) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, classmethod | staticmethod) else member


def _is_code(member: object) -> bool:
    return callable(_function_in(member)) and not isinstance(member, type)


def _is_special(name: str, member: object) -> bool:
    return name.startswith("__") and _is_code(member)


def _owner(value: Any) -> object:
    return value.__self__ if type(value) in (MethodType, BuiltinMethodType) else value


def _target(reference: Any, _: object) -> object:
    return reference() if type(reference) is weakref.ref else reference.get(None)


def _write(read: object, owner: Any, key: Any, value: Any) -> None:
    if read is dict.get:
        owner[key] = value
    elif read is getattr or read is _member:
        setattr(owner, key, value)
    elif read is _bytes:
        owner[...] = np.frombuffer(value, owner.dtype).reshape(owner.shape)
    elif read is contents:
        owner.clear()
        if isinstance(owner, Mapping):
            for name, item in zip(value, value[len(value) // 2 :], strict=False):
                owner[name] = item  # type: ignore[index]
        else:
            (owner.update if isinstance(owner, set) else owner.extend)(value)
