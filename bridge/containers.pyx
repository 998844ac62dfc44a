"""Finding and replacing the arrays in nested tuples, lists, mappings and dataclasses."""

cimport cython
from cpython.dict cimport PyDict_Values
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_IsValid
from dlbridge._fallback cimport BufferAdapter, has_memory
from dlbridge._lookup cimport adapter_for, is_known_array

import contextlib
import copy
import dataclasses
import numbers
import operator
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any

import numpy

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char*) except *
    void Py_LeaveRecursiveCall()

cdef enum:
    MAX_DEPTH = 200

cdef tuple NOT_ARRAYS = (numpy.generic, bytes, numbers.Number)  # though an op would take them
cdef tuple INHERITED_COPIES = (None, UserDict.__copy__, defaultdict.__copy__)
cdef tuple COLLECTIONS = (list, dict, set, deque)
cdef tuple INHERITED_SETTERS = (dict.__setitem__, OrderedDict.__setitem__, UserDict.__setitem__)


cdef inline bint is_plain_value(object value) noexcept:
    return value is None or type(value) is float or type(value) is int or type(value) is str or type(value) is bool


cdef bint is_array(object value) except -1:
    if is_known_array(value):
        return True
    if is_plain_value(value):
        return False
    if PyCapsule_CheckExact(value):
        return PyCapsule_IsValid(value, "dltensor") or PyCapsule_IsValid(value, "dltensor_versioned")
    if not isinstance(adapter_for(value), BufferAdapter):
        return not isinstance(value, numpy.generic)  # which speaks DLPack from NumPy 2.6
    # A class shows its instances' protocols, and a ctypes function has a buffer.
    return not (callable(value) or isinstance(value, NOT_ARRAYS)) and has_memory(value)


cdef bint is_numpy_number(object value) except -1:
    return isinstance(value, numpy.generic) and value.dtype.kind not in "mM" and type(value.item()) in (
        bool, int, float, complex
    )


cpdef bint is_container(object value) except -1:
    """A tuple, list or dict, which every Visitor looks into."""
    if isinstance(value, dict):
        return type(value) is dict or not hasattr(type(value), "toarray")  # one of SciPy's sparse arrays
    return isinstance(value, (tuple, list))


cpdef bint is_object_container(object value) except -1:
    """A dataclass or a mapping other than a dict, which a Visitor looks into if it `opens` it."""
    if is_plain_value(value) or isinstance(value, (tuple, list, dict)):
        return False
    return hasattr(type(value), "__dataclass_fields__") or isinstance(value, Mapping)


cdef list attribute_names(object container):
    """A dataclass's fields, or those of a result tuple that unpacking leaves out."""
    if isinstance(container, tuple):
        return [name for name in getattr(container, "__dict__", ()) if not name.startswith("_")]
    return [field.name for field in dataclasses.fields(container) if hasattr(container, field.name)]


cdef inline bint is_mapping(object container) except -1:
    return isinstance(container, dict) or (not isinstance(container, (tuple, list)) and isinstance(container, Mapping))


cpdef list members(object container):
    if type(container) is tuple or isinstance(container, list):
        return list(container)
    if type(container) is dict:
        return PyDict_Values(container)
    if is_mapping(container):
        return list(container.values())
    named = [getattr(container, name) for name in attribute_names(container)]
    return [*container, *named] if isinstance(container, tuple) else named


cdef str step_to(object container, Py_ssize_t position):
    """How Python spells the way from a container to one of its members."""
    if is_mapping(container):
        return f"[{list(container)[position]!r}]"
    cdef Py_ssize_t indexed = len(container) if isinstance(container, (tuple, list)) else 0
    if position >= indexed:
        return f".{attribute_names(container)[position - indexed]}"
    return f".{container._fields[position]}" if hasattr(container, "_fields") else f"[{position}]"


cdef object with_members(object container, list items):
    """A subclass's constructor may take anything, so it is called only if there is no other way."""
    if type(container) is tuple:
        return tuple(items)
    if type(container) is list:
        return items[:]
    if type(container) is dict:
        return dict_like(container, items)
    if isinstance(container, tuple):  # whose private attributes stay, as the methods of SciPy's results need
        return tuple_like(container, items)
    if is_mapping(container):
        return mapping_like(container, items)
    cdef bint is_list = isinstance(container, list)
    if is_list and not is_safe_to_refill(container):
        rebuilt = list.__new__(type(container))
        list.extend(rebuilt, items)
        set_attributes(rebuilt, container, own_attributes(container))
    else:
        rebuilt = copy.copy(container)
        set_members(rebuilt, container, items)
    if len(getattr(container, "__dict__", ())) > (0 if is_list else len(items)):
        keys = range(len(items)) if is_list else attribute_names(container)
        set_attributes(rebuilt, container, mirrors(container, keys, items))
    return rebuilt


cdef bint is_safe_to_refill(object container) except -1:
    """A shallow copy shares its attributes, which the class's own way to store an item might change."""
    cls = type(container)
    if getattr(cls, "__copy__", None) not in INHERITED_COPIES:
        return True
    if isinstance(container, list):
        return cls.__setitem__ is list.__setitem__ and cls.append is list.append and cls.extend is list.extend
    return cls.__setitem__ in INHERITED_SETTERS


cdef dict dict_like(dict container, list items):
    cdef dict rebuilt = container.copy()  # which never has to grow
    cdef Py_ssize_t position
    for position, key in enumerate(container):
        rebuilt[key] = items[position]
    return rebuilt


cdef int set_members(object container, object like, list items) except -1:
    if isinstance(container, list):
        container[:] = items
    elif is_mapping(container):
        for key, item in zip(like, items):
            container[key] = item
    else:
        for name, item in zip(attribute_names(like), items):
            object.__setattr__(container, name, item)  # it may be frozen
    return 0


cdef object tuple_like(object container, list items):
    cls = type(container)
    if hasattr(cls, "n_sequence_fields"):  # a named tuple made in C, as torch returns
        return cls(items)
    rebuilt = tuple.__new__(cls, items[:len(container)])
    if hasattr(container, "__dict__"):
        vars(rebuilt).update(vars(container))
        vars(rebuilt).update(zip(attribute_names(container), items[len(container):]))
    return rebuilt


cdef object mapping_like(object container, list items):
    """A plain dict if its own type cannot hold the items, as a file's cannot."""
    if type(container) is OrderedDict:  # a state_dict, with its _metadata
        rebuilt = OrderedDict(zip(container, items))
        vars(rebuilt).update(vars(container))
        return rebuilt
    plain = dict(zip(container, items))
    if type(container) in (MappingProxyType, ChainMap):
        return type(container)(plain)
    loses_attributes = isinstance(container, defaultdict) and attributes(container)  # in its copy
    if isinstance(container, (dict, UserDict)) and is_safe_to_refill(container) and not loses_attributes:
        with contextlib.suppress(TypeError, KeyError):  # it is frozen, or looks its attributes up as keys
            rebuilt = copy.copy(container)
            set_members(rebuilt, container, items)
            if not (isinstance(container, UserDict) and len(vars(container)) == 1):  # whose copy has its own `data`
                set_attributes(rebuilt, container, mirrors(container, container, list(rebuilt.values())))
            return rebuilt
    with contextlib.suppress(Exception):
        rebuilt = twin(container, items)
        if all([rebuilt[key] is item or not is_array(item) for key, item in plain.items()]):
            return rebuilt
    return plain


cdef dict attributes(object container):
    state = object.__getstate__(container)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state or {})


cdef int set_attributes(object container, object like, dict values) except -1:
    own = vars(like) if type(like).__dictoffset__ else ()
    if own is like:
        object.__setattr__(container, "__dict__", container)
        return 0
    for name, value in values.items():
        if name in own:  # a property of that name may have no setter
            vars(container)[name] = value
        else:
            object.__setattr__(container, name, value)
    return 0


cdef dict own_attributes(object container):
    return {
        name: copy.copy(value) if isinstance(value, COLLECTIONS) and value is not container else value
        for name, value in attributes(container).items()
    }


cdef dict mirrors(object container, object keys, list items):
    """New values for the attributes that hold one of the members, or all of them."""
    cdef dict state = attributes(container), found = {}
    if not state:
        return found
    cdef dict old = dict(zip(keys, members(container))), new = dict(zip(old, items))
    cdef dict replaced = {id(old[key]): new[key] for key in old if not is_plain_value(old[key])}
    for name, value in state.items():
        if name in old and value is old[name]:
            found[name] = new[name]
        elif id(value) in replaced:
            found[name] = replaced[id(value)]
        elif (old or is_mapping(container)) and value is not container and is_store(value, old):
            Py_EnterRecursiveCall(" in containers that are each other's attributes")
            try:
                found[name] = with_members(value, [new[key] for key in value] if is_mapping(value) else items)
            finally:
                Py_LeaveRecursiveCall()
    return found


cdef bint is_store(object value, dict held) except -1:
    if isinstance(value, (tuple, list)):
        return len(value) == len(held) and all(map(operator.is_, value, held.values()))
    # A frozen mapping may wrap each inner dict anew when it is asked for it.
    return is_mapping(value) and value.keys() == held.keys() and all(
        [value[key] is item or (is_mapping(item) and is_mapping(value[key])) for key, item in held.items()]
    )


cdef object twin(object mapping, list items):
    """One with the same state and its own store, made without its constructor or its __setitem__."""
    cdef dict changed = mirrors(mapping, mapping, items)
    base = OrderedDict if isinstance(mapping, OrderedDict) else dict if isinstance(mapping, dict) else object
    if hasattr(type(mapping), "__del__") or (base is object and not changed):  # it could close what the two share
        raise TypeError("its items are kept elsewhere")
    rebuilt = base.__new__(type(mapping))
    if base is not object:
        for key, item in zip(mapping, items):
            base.__setitem__(rebuilt, key, item)
    if isinstance(mapping, defaultdict):
        changed["default_factory"] = mapping.default_factory
    set_attributes(rebuilt, mapping, own_attributes(mapping) | changed)
    return rebuilt


cdef bint is_stored_group(object value) except -1:
    """zarr's is a dataclass and no Mapping, and lists its members in no fixed order."""
    return type(value).__module__ == "zarr.core.group" and hasattr(value, "keys")


cdef list contents(object container):
    return [*members(container), *container] if is_mapping(container) else members(container)


cdef dict snapshot(object container):
    """Each attribute's value, with what it holds if it is a collection."""
    if type(container) is dict or type(container) is list or getattr(container, "__dict__", None) is container:
        return None
    return {name: (value, held_in(value)) for name, value in attributes(container).items()}


cdef list held_in(object value):
    if not isinstance(value, COLLECTIONS):
        return []
    return contents(value) if isinstance(value, dict) else list(value)


cdef inline bint are_same(list first, list second) except -1:
    return len(first) == len(second) and all(map(operator.is_, first, second))


cdef class Visitor:
    """Rebuilds nested containers with each array replaced."""

    cdef bint takes(self, object value) except -1:
        return is_array(value) or (self.wants_scalars and is_numpy_number(value))

    cdef object replace(self, object array):
        raise NotImplementedError

    cdef object rebuild(self, object container, list before, list after):
        stand_in = with_members(container, after)
        if not isinstance(container, tuple) or type(container).__dictoffset__:
            if self.rebuilt is None:
                self.rebuilt = []
            self.rebuilt.append((container, stand_in, before, contents(stand_in), snapshot(stand_in)))
        return stand_in

    cdef object visit(self, object value):
        # Assigning to `value` would add a reference, which _nested counts (REFERENCES_IF_SINGLE).
        if not (isinstance(value, (tuple, list, dict)) and is_container(value)):
            if self.takes(value):
                return self.replace(value)
            if self.opens is None or not (is_object_container(value) and self.opens(value)):
                return value
            if is_stored_group(value):
                return self.visit({key: value[key] for key in sorted(value.keys())})
        if self.enclosing is None:
            self.enclosing = []
        for outer in self.enclosing:
            if outer is value:
                raise ValueError(f"this {type(value).__name__} contains itself; pass its arrays without the cycle")
        if len(self.enclosing) == MAX_DEPTH:
            raise ValueError(f"containers are nested more than {<int>MAX_DEPTH} deep; flatten them")
        self.enclosing.append(value)
        try:
            return self.visit_container(value)
        finally:
            self.enclosing.pop()

    cdef object visit_container(self, object container):
        """One with nothing to replace is passed on as it is, so that a wrapped function can fill it."""
        cdef list before = members(container), after = before[:]
        cdef bint changed = self.copies_containers
        cdef Py_ssize_t position = 0
        try:
            for position in range(len(before)):
                after[position] = self.visit(before[position])
                changed = changed or after[position] is not before[position]
        except Exception:
            self.note_failure(container, position)
            raise
        return self.rebuild(container, before, after) if changed else container

    cdef int note_failure(self, object container, Py_ssize_t position) except -1:
        self.failed_at = step_to(container, position) + (self.failed_at or "")
        return 0

    cdef int write_back(self, Visitor inverse) except -1:
        """Repeat on each container what has since been done to its stand-in. `inverse` converts new items."""
        cdef Restorer restorer = None
        for container, stand_in, _, given, state in self.rebuilt:
            has_same_items = are_same(contents(stand_in), given)
            now = None if state is None else snapshot(stand_in)
            changed = [] if state is None else [
                name for name in {**state, **now} if not (
                    name in state and name in now and now[name][0] is state[name][0]
                    and are_same(now[name][1], state[name][1])
                )
            ]
            if has_same_items and not changed:
                continue
            restorer = restorer or Restorer(self.rebuilt, inverse)
            if not (has_same_items or isinstance(container, tuple)):
                restorer.repeat_items(container, stand_in)
            for name in changed:
                restorer.repeat_attribute(container, name, state.get(name), now.get(name))
        return 0


@cython.final
cdef class Restorer:
    """Gives the caller's containers what their stand-ins now hold."""

    cdef dict originals  # by the id of what stands in
    cdef list met  # so that no id is used again
    cdef Visitor inverse

    def __cinit__(self, list rebuilt, Visitor inverse) -> None:
        self.inverse, self.met = inverse, []
        self.originals = {id(new): old for entry in rebuilt for old, new in zip(entry[2], entry[3])}
        self.originals.update({id(entry[1]): entry[0] for entry in rebuilt})

    cdef list restored(self, list values):
        for value in values:
            if id(value) not in self.originals:
                self.originals[id(value)] = self.inverse.visit(value)
                self.met.append(value)
        return [self.originals[id(value)] for value in values]

    cdef int repeat_items(self, object container, object stand_in) except -1:
        items = self.restored(members(stand_in))
        is_twin = type(stand_in) is type(container) and isinstance(container, (list, dict, UserDict))
        if not is_twin or is_safe_to_refill(container):
            if isinstance(container, MutableMapping):
                make_room(container, list(stand_in))
            set_members(container, stand_in, items)
        # Otherwise its own way to store them has run already. A UserDict's are in an attribute.
        elif isinstance(container, list):
            list.__setitem__(container, slice(None), items)
        elif isinstance(container, dict):
            base = OrderedDict if isinstance(container, OrderedDict) else dict
            pairs = list(zip(base.keys(stand_in), self.restored(list(base.values(stand_in)))))
            base.clear(container)
            for key, item in pairs:
                base.__setitem__(container, key, item)
        return 0

    cdef int repeat_attribute(self, object container, str name, tuple before, tuple now) except -1:
        cdef dict own = attributes(container)
        if now is None:
            if name in own:
                object.__delattr__(container, name)
        elif before is None or now[0] is not before[0]:
            set_attributes(container, container, {name: self.restored([now[0]])[0]})
        elif id(now[0]) not in self.originals and own.get(name, now[0]) is not now[0]:  # the stand-in had a copy
            if isinstance(now[0], (list, dict)):
                self.repeat_items(own[name], now[0])
            else:
                own[name].clear()
                (own[name].update if isinstance(now[0], set) else own[name].extend)(self.restored(now[1]))
        return 0


cdef int make_room(object mapping, list keys) except -1:
    """Delete what keeps it from getting these keys in this order. A subclass may not know of a `clear`."""
    cdef Py_ssize_t kept = 0
    for key in list(mapping):
        if kept < len(keys) and key == keys[kept]:
            kept += 1
        else:
            del mapping[key]
    return 0


@cython.final
cdef class Mapper(Visitor):
    cdef object function

    cdef object replace(self, object array):
        return self.function(array)


def map_arrays(
    function: Callable[[Any], Any], value: Any, *, bint copies_containers=False,
    opens: Callable[[Any], bool] | None = None,
) -> Any:
    cdef Mapper mapper = Mapper.__new__(Mapper)
    mapper.function, mapper.copies_containers, mapper.opens = function, copies_containers, opens
    return mapper.visit(value)


@cython.final
cdef class Collector(Visitor):
    cdef list found

    cdef object replace(self, object array):
        self.found.append(array)
        return array


def arrays_in(value: object, opens: Callable[[Any], bool] | None = None) -> list[Any]:
    cdef Collector collector = Collector.__new__(Collector)
    collector.found, collector.opens = [], opens
    collector.visit(value)
    return collector.found


def holds_foreign_arrays(str framework, value: object) -> bool:
    """An `opens` for a function of this framework. Its own models, settings and open files stay closed."""
    try:
        arrays = arrays_in(value, is_record)
    except ValueError:  # it has a cycle, so it is no batch
        return False
    return any([adapter_for(array).accepts is not None and adapter_for(array).name not in (framework, "numpy")
                for array in arrays])


def is_record(value: object) -> bool:
    """Not a callable object, and not a mapping that may load its values when asked for them."""
    return not (callable(value) or hasattr(type(value), "__enter__") or is_stored_group(value))
