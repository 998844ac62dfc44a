"""Nested arguments or results with their arrays taken out, to be filled with others later."""

cimport cython
from dlbridge._fallback cimport shows
from dlbridge.containers cimport Visitor, attributes, is_array, own_attributes, set_attributes, with_members
from dlbridge.kernels.runtime._settings cimport key_of

import copy
import enum
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy

from dlbridge.calls import Spec
from dlbridge.containers import is_container, is_object_container, is_record, map_arrays, members

cdef object NumPyScalar = numpy.generic
cdef frozenset PLAIN = frozenset((bool, int, float, complex, str, type(None)))
cdef tuple UNCHANGING = (
    type, enum.Enum, functools.partial, types.FunctionType, types.MethodType, types.ModuleType, bytes, range, set,
    frozenset,
)
cdef list MARKS = []  # by position; an attribute that holds a member is known by holding its mark


class StructureError(ValueError):
    """A value is not laid out like the Structure."""


@cython.final
cdef class Slot:
    cdef Py_ssize_t number


@cython.final
cdef class Branch:
    cdef object container  # with marks for its members, so that it keeps no array alive
    cdef list children  # Slots, Branches and constants
    cdef object state  # what it has beside its items, if it is of a class that can have more


@cython.final
cdef class Hollower(Visitor):
    cdef list leaves, records, strays
    cdef bint by_shape, fixes_numpy, has_objects

    cdef object visit(self, object value):
        if type(value) is Spec or (self.by_shape and has_shape(value)):
            return self.replace(value)
        node = Visitor.visit(self, value)
        return self.as_it_is_now(value) if node is value and type(value) not in PLAIN else node

    cdef object as_it_is_now(self, object value):
        """A record of settings may be changed before the Structure is filled."""
        if is_record(value) and hasattr(type(value), "__dataclass_fields__"):
            try:
                record = map_arrays(self.array_as_it_is_now, value, copies_containers=True, opens=is_record)
                self.records.append((record, key_of(members(record))))
                return record
            except ValueError:  # it has a cycle
                self.has_objects = True
        if may_change(value):
            self.has_objects = self.has_objects or not hasattr(type(value), "__dataclass_fields__")
            if type(value).__name__ in ("Namespace", "SimpleNamespace"):
                return copy.copy(value)
        return value

    def array_as_it_is_now(self, array: Any) -> Any:
        if not (self.fixes_numpy and isinstance(array, numpy.ndarray)):
            return array
        if type(array) is not numpy.ndarray or array.dtype.hasobject:
            self.has_objects = True
            return array
        return numpy.ndarray(array.shape, array.dtype, array.tobytes())

    cdef object replace(self, object array):
        cdef Slot slot = Slot.__new__(Slot)
        slot.number = len(self.leaves)
        self.leaves.append(array)
        return slot

    cdef object rebuild(self, object container, list before, list after):
        cdef Branch branch = Branch.__new__(Branch)
        while len(MARKS) < len(after):
            MARKS.append(object())
        branch.container = hollow = with_members(container, MARKS[:len(after)])
        branch.children = after
        if type(hollow) not in (tuple, list, dict):
            if not isinstance(hollow, tuple) and attributes(hollow):
                own = own_attributes(hollow)  # the caller's may change
                set_attributes(hollow, hollow, own)
                self.records += [(each, key_of(members(each))) for each in own.values() if type(each) in (list, dict)]
            branch.state = attributes(hollow), hollow.default_factory if isinstance(hollow, defaultdict) else None
            self.has_objects = self.has_objects or holds_objects(branch.state[0], {id(hollow)})
            for name, value in branch.state[0].items():
                if type(value) is not object and type(value) not in PLAIN:
                    held = members(value) if type(value) in (tuple, list, dict) else [value]
                    self.strays += [(name, each) for each in held if has_shape(each)]
        return branch


cdef bint may_change(object value) except -1:
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__") or isinstance(value, Collection)
    return has_attributes and not (isinstance(value, UNCHANGING) or hasattr(value, "__wrapped__"))


cdef bint holds_objects(object value, set seen) except -1:
    """Whether something in it could change and leave its key the same."""
    if type(value) in PLAIN or type(value) is object or id(value) in seen:
        return False
    if not (is_container(value) or hasattr(type(value), "__dataclass_fields__")):
        return may_change(value)
    seen.add(id(value))
    return any([holds_objects(each, seen) for each in members(value)])


cdef inline bint has_shape(object value) except -1:
    return shows(value, "shape") and shows(value, "dtype") and not isinstance(value, type)


def taken_apart(
    value: Any, opens: Callable[[Any], bool] | None = None, *, bint by_shape=False, bint fixes_numpy=False,
) -> tuple[Structure, list]:
    """A Spec counts as an array, and with `by_shape` so does anything that has a shape and a dtype.

    fixes_numpy: a NumPy array in a closed record is taken by value, for a compiler that makes a constant of it.
    """
    cdef Hollower hollower = Hollower.__new__(Hollower)
    hollower.leaves, hollower.opens, hollower.by_shape, hollower.copies_containers = [], opens, by_shape, True
    hollower.fixes_numpy, hollower.records, hollower.strays = fixes_numpy, [], []
    cdef Structure structure = Structure.__new__(Structure)
    structure.root = hollower.visit(value)
    structure.key, structure.count = key_of_node(structure.root), len(hollower.leaves)
    structure.has_objects, structure.records = hollower.has_objects, hollower.records
    structure.strays = hollower.strays
    return structure, hollower.leaves


@cython.final
cdef class Structure:
    """key: equal only for structures that no function could tell apart, unless by looking into their objects.
    has_objects: whether there are any such, which have attributes and are no records.
    strays: each array that a container holds in an attribute and not as a member, after the attribute's name.
    """

    cpdef object filled(self, object leaves):
        return fill(self.root, leaves, False)

    def filled_apart(self, leaves: Sequence[Any]) -> Any:
        """With its own copy of each list, dict or set in an attribute."""
        return fill(self.root, leaves, True)

    cpdef list leaves_in(self, object value):
        """What `value` has in the arrays' places. Mappings are matched by key, and any sequence will do for another."""
        cdef list leaves = []
        if not collect(self.root, value, leaves):
            found, wanted = outline(value), outline(self.filled([numpy.empty(0)] * self.count))
            if found == wanted:
                found += " with another value in what is no array (only arrays may vary)"
            raise StructureError(f"{found}, not {wanted}")
        return leaves

    cdef bint is_intact(self, object filled, object leaves) except -1:
        """Whether what `filled` made of these leaves is as it was."""
        return holds(self.root, filled, leaves) and all([key_of(members(each)) == key for each, key in self.records])


cdef bint holds(object node, object value, object leaves) except -1:
    if type(node) is not Branch:
        return value is (leaves[(<Slot>node).number] if type(node) is Slot else node)
    items, container = members(value), (<Branch>node).container
    if len(items) != len((<Branch>node).children):
        return False
    if type(container) is not tuple and isinstance(container, (dict, Mapping)) and list(value) != list(container):
        return False
    for child, item in zip((<Branch>node).children, items):
        if not holds(child, item, leaves):
            return False
    return (<Branch>node).state is None or has_attributes(value, (<Branch>node).state[0])


cdef bint has_attributes(object container, dict hollow) except -1:
    """Marks and collections are left out, as filling replaces them."""
    cdef dict now = attributes(container)
    for name, value in hollow.items():
        if name not in now or not (now[name] is value or type(value) is object or is_collection(value)):
            return False
    return len(now) == len(hollow) or all(
        [isinstance(getattr(type(container), name, None), functools.cached_property) for name in now.keys() - hollow]
    )


cdef inline bint is_collection(object value) except -1:
    return type(value) is not str and isinstance(value, Collection)


cdef object key_of_node(object node):
    if type(node) is not Branch:
        return None if type(node) is Slot else key_of(node)
    container = (<Branch>node).container
    names = None if type(container) is tuple or not isinstance(container, (dict, Mapping)) else key_of(list(container))
    children = tuple([key_of_node(child) for child in (<Branch>node).children])
    return type(container), names, key_of((<Branch>node).state), children


cdef object fill(object node, object leaves, bint apart):
    if type(node) is not Branch:
        return leaves[(<Slot>node).number] if type(node) is Slot else node
    cdef Branch branch = <Branch>node
    filled = with_members(branch.container, [fill(child, leaves, apart) for child in branch.children])
    if apart and branch.state is not None and branch.state[0]:
        own = own_attributes(filled)
        shared = [name for name, value in attributes(filled).items() if value is branch.state[0].get(name)]
        set_attributes(filled, filled, {name: own[name] for name in shared})
    return filled


cdef bint collect(object node, object value, list leaves) except -1:
    if type(node) is Slot:
        leaves.append(numpy.asarray(value) if isinstance(value, NumPyScalar) else value)
        return is_array(value) or has_shape(value)
    if type(node) is not Branch:
        return value is node or key_of(value) == key_of(node)
    container, children = (<Branch>node).container, (<Branch>node).children
    if isinstance(container, (tuple, list)):
        if not isinstance(value, (tuple, list)):
            return False
        items = members(value) if type(value) is type(container) else list(value)
    elif isinstance(container, Mapping):
        if not isinstance(value, Mapping) or value.keys() != container.keys():
            return False
        items = [value[key] for key in container]
    elif type(value) is type(container):
        items = members(value)
    else:
        return False
    return len(items) == len(children) and all([collect(child, item, leaves) for child, item in zip(children, items)])


def outline(value: Any) -> str:
    """For messages."""
    if shows(value, "shape"):
        return "array"
    if isinstance(value, Mapping):
        return "{" + ", ".join([f"{key!r}: {outline(each)}" for key, each in value.items()]) + "}"
    if is_container(value) or is_object_container(value):
        return f"({', '.join(map(outline, members(value)))})"
    return "None" if value is None else type(value).__name__
