"""Calling an op: bind its arguments, read its operands, and find the plan for their signature."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcmp
from dlbridge._device cimport on_cuda, on_host
from dlbridge._layout cimport MAX_NDIM
from dlbridge._lookup cimport adapter_for, is_known_array, read_operand
from dlbridge._tensor cimport Tensor, ranges_overlap, recycle_all, same_view, summary
from dlbridge._types cimport set_type_attribute
from dlbridge.kernels.runtime._launch cimport as_scalar
from dlbridge.kernels.runtime._replay cimport MAX_OPERANDS, Replay

import operator
import os
import weakref

from dlbridge import registry
from dlbridge.kernels.runtime.placement import permit_move

cdef extern from *:
    """
    static void enable_vectorcall(PyObject *op, void *member) {
      Py_TYPE(op)->tp_vectorcall_offset = (char *)member - (char *)op;
      Py_TYPE(op)->tp_call = PyVectorcall_Call;
      Py_TYPE(op)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void enable_vectorcall(object op, void* member)
    Py_ssize_t PyVectorcall_NARGS(size_t)

cdef enum:
    MAX_PARAMETERS = 48
    CACHED_PLANS = 1024  # for each op
    KEY_WORDS = 1 + (MAX_OPERANDS + 1) * (3 + 2 * MAX_NDIM)
    HOST = -1

cdef object services = registry.services
cdef object REQUIRED = object(), OUT = "out"
# How a compiled graph names an op. No other process has the same token, so no cached graph can go stale.
by_token = weakref.WeakValueDictionary()


class Symbol:
    """A stand-in for an array. An op that gets one as an operand returns `apply`'s answer."""

    def apply(self, op, operands, parameters, out):
        raise NotImplementedError


cdef object symbol_class = Symbol
cdef PyTypeObject* SYMBOL_TYPE = <PyTypeObject*>symbol_class


@cython.final
cdef class Op:
    """A function of arrays that replays one cached plan per signature."""

    cdef void* vectorcall
    cdef dict __dict__
    cdef object __weakref__
    cdef Py_ssize_t operand_count
    cdef object planner
    cdef str name
    # Arguments are bound to slots: the operands, then `out`, then the other parameters.
    cdef tuple slot_names
    cdef tuple defaults
    cdef dict keyword_slots
    cdef Py_ssize_t out_slot
    cdef int positional_slots[MAX_PARAMETERS]
    cdef int positional_count
    cdef object captures
    cdef dict plans  # None until the op is defined
    cdef Replay last_replay
    cdef bytes last_key
    cdef tuple last_settings

    def __cinit__(self, str name not None):
        self.name = name
        token = f"{name}:{os.urandom(8).hex()}"
        vars(self).update(__name__=name, __qualname__=name, token=token)
        by_token[token] = self
        self.vectorcall = <void*>call
        enable_vectorcall(self, &self.vectorcall)

    def define(self, signature, operands, planner, definition=None, doc=None):
        parameters = signature.parameters
        self.operand_count = len(operands)
        self.slot_names = (*operands, "out", *[key for key in parameters if key not in (*operands, "out")])
        if self.operand_count > MAX_OPERANDS or len(self.slot_names) > MAX_PARAMETERS:
            raise ValueError(f"{self.name} has {len(parameters)} parameters; the limit is {<int>MAX_OPERANDS}")
        defaults = {key: REQUIRED if each.default is each.empty else each.default for key, each in parameters.items()}
        self.defaults = tuple(map(defaults.get, self.slot_names))
        self.keyword_slots, self.positional_count = {}, 0
        for key, parameter in parameters.items():
            if parameter.kind != parameter.POSITIONAL_ONLY:
                self.keyword_slots[key] = self.slot_names.index(key)
            if parameter.kind != parameter.KEYWORD_ONLY:
                self.positional_slots[self.positional_count] = self.slot_names.index(key)
                self.positional_count += 1
        self.out_slot = self.keyword_slots.get(OUT, -1)
        self.planner = planner
        vars(self).update(__signature__=signature, __doc__=doc, operands=tuple(operands), definition=definition)
        self.plans = {}
        return self

    def invoke(self, operands, parameters):
        """Call with the operands in order, and every other parameter by name."""
        cdef PyObject* slots[MAX_PARAMETERS]
        load_definition(self)
        cdef tuple values = (*operands, None, *[parameters[key] for key in self.slot_names[self.operand_count + 1:]])
        if len(values) != len(self.slot_names):
            raise TypeError(f"{self.name} has {self.operand_count} operands, not {len(operands)}")
        for slot in range(len(values)):
            slots[slot] = PyTuple_GET_ITEM(values, slot)
        return dispatch(self, slots)

    def watch(self, captures):
        """Forget all plans whenever something in these Captures has changed."""
        self.captures = captures

    def __repr__(self):
        return f"<dlbridge op {self.name}{self.__signature__}>"

    def __reduce__(self):
        if services["ops"].get(self.name) is self:
            return registry.load, (f"dlbridge:{self.name}",)
        if registry.is_importable(self):
            return self.__qualname__
        return services["fuse"], (self.definition.function, self.definition.static)


cdef int load_definition(Op op) except -1:
    """The public ops exist from import on, but the table that defines them is slow to import, and waits."""
    if op.plans is None and services["ops"].get(op.name) is not op:
        raise TypeError(f"the op {op.name} is not defined")
    return 0


class DefinedLater:
    """An attribute that define() sets, which hides this one."""

    def __init__(self, name):
        self.name = name

    def __get__(self, op, owner):
        if op is None:
            return None
        load_definition(op)
        return vars(op)[self.name]


cdef object call(Op op, PyObject** arguments, size_t flagged_count, PyObject* keywords):
    cdef PyObject* slots[MAX_PARAMETERS]
    cdef Py_ssize_t slot, position, count = PyVectorcall_NARGS(flagged_count)
    if op.plans is None:
        load_definition(op)
    if count > op.positional_count:
        raise TypeError(f"{op.name}{op.__signature__} got {count} positional arguments")
    for slot in range(len(op.slot_names)):
        slots[slot] = NULL
    for position in range(count):
        slots[op.positional_slots[position]] = arguments[position]
    if keywords != NULL:
        for keyword in <tuple>keywords:
            slot = op.out_slot if keyword is OUT else op.keyword_slots.get(keyword, -1)
            if slot < 0 or slots[slot] != NULL:
                raise TypeError(f"{op.name}{op.__signature__} got an unexpected or repeated keyword {keyword!r}")
            slots[slot] = arguments[count]
            count += 1
    for slot in range(len(op.slot_names)):
        if slots[slot] == NULL:
            slots[slot] = PyTuple_GET_ITEM(op.defaults, slot)
            if slots[slot] == <PyObject*>REQUIRED:
                raise TypeError(f"{op.name}{op.__signature__} is missing {op.slot_names[slot]!r}")
    return dispatch(op, slots)


cdef tuple given_operands(Op op, PyObject** slots):
    return tuple([<object>slots[slot] for slot in range(op.operand_count)])


cdef object frozen(object value):
    """A setting's present value, in a form that cannot change."""
    if type(value) is tuple or type(value) is list:
        items = tuple([frozen(item) for item in value])
        return value if type(value) is tuple and all(map(operator.is_, items, value)) else items
    if value is None or type(value) is int or type(value) is bool or type(value) is str:
        return value
    # A 0-d array of any framework may stand for an axis.
    return value.item() if hasattr(value, "item") and getattr(value, "shape", None) == () else value


cdef object types_of(object value):
    return tuple([types_of(item) for item in value]) if type(value) is tuple else type(value)


cdef tuple settings_of(Op op, PyObject** slots):
    """The arguments that are neither operands nor `out`, made hashable."""
    cdef list settings = []
    cdef Py_ssize_t slot
    for slot in range(op.operand_count + 1, len(op.slot_names)):
        settings.append(frozen(<object>slots[slot]))
    return tuple(settings)


cdef dict parameters_of(Op op, PyObject** slots):
    return dict(zip(op.slot_names[op.operand_count + 1:], settings_of(op, slots)))


cdef int place_of(Op op, Tensor tensor) except -2:
    if on_cuda(tensor.dl.device):
        return tensor.dl.device.device_id
    if on_host(tensor.dl.device):
        return HOST
    raise ValueError(f"{op.name} runs on the CPU and on CUDA, not on {tensor.device}")


cdef object dispatch(Op op, PyObject** slots):
    cdef Py_ssize_t count = op.operand_count
    cdef list values = [None] * (count + (slots[count] != <PyObject*>None))
    result = read_and_run(op, slots, values)
    recycle_all(values)
    return result


cdef object read_and_run(Op op, PyObject** slots, list values):
    """`values` receives the operands as Tensors and numbers, and then the results."""
    cdef Py_ssize_t slot, count = op.operand_count
    cdef Tensor tensor, lead = None, out = None, differentiable = None
    cdef object lead_array = None, out_array = <object>slots[count]
    for slot in range(count + 1):
        if not is_known_array(<object>slots[slot]) and slots[slot] != <PyObject*>None:
            if PyObject_TypeCheck(<object>slots[slot], SYMBOL_TYPE):
                return (<object>slots[slot]).apply(op, given_operands(op, slots), parameters_of(op, slots), out_array)
    for slot in range(count):
        given = <object>slots[slot]
        if given is None:
            continue
        value = None if is_known_array(given) else as_scalar(given)
        if value is None:
            value = tensor = read_operand(given, True)
            if lead is None:
                lead, lead_array = tensor, given
            if tensor.needs_gradient:
                differentiable = tensor
        values[slot] = value
    if out_array is not None:
        lead = out = read_operand(out_array, False)
        if differentiable is not None or out.needs_gradient:
            raise ValueError(f"{op.name} cannot record a gradient with out=; drop out=, or use torch.no_grad()")
        if out.readonly:
            raise ValueError(f"out is read-only ({summary(out)} from {out.source.name}); pass a writable array")
        values[count] = out
    elif lead is None:
        raise TypeError(f"{op.name} needs at least one array, and got only {given_operands(op, slots)}")
    elif differentiable is not None:
        return differentiable.source.record(op, given_operands(op, slots), parameters_of(op, slots))

    cdef int place = place_of(op, lead)
    cdef dict moved = None
    for slot in range(count):
        if type(values[slot]) is Tensor and place_of(op, <Tensor>values[slot]) != place:
            permit_move(op.name, values[slot].device, lead.device)
            values[slot] = services["duplicate"](
                values[slot], f"placement for {op.name}", "cpu" if place == HOST else place, None, lead.source,
                lead.fixed_stream,
            )
            moved = {**(moved or {}), slot: values[slot]}
    cdef Replay replay = find_replay(op, values, slots, place)
    if replay.composite is not None:
        operands = given_operands(op, slots)
        if moved is not None:
            operands = [moved.get(slot, given) for slot, given in enumerate(operands)]
        return replay.composite(*operands, out=out_array)
    if out is None:
        return replay.run(values, lead, adapter_for(lead_array), False)
    if separate_from_out(values, replay.in_place):
        replay = find_replay(op, values, slots, place)
    replay.run(values, lead, None, True)
    return out_array


cdef bint separate_from_out(list values, bint in_place) except -1:
    """Replace each operand that `out` might overwrite before it is read by a copy. True if there was one."""
    cdef Tensor tensor, out = <Tensor>values[len(values) - 1]
    cdef Py_ssize_t slot
    cdef bint replaced = False
    for slot in range(len(values) - 1):
        if type(values[slot]) is Tensor:
            tensor = <Tensor>values[slot]
            if ranges_overlap(tensor, out) and not (in_place and same_view(tensor, out)):
                values[slot] = services["duplicate"](
                    tensor, "out overlaps this operand", None, None, out.source, out.fixed_stream
                )
                replaced = True
    return replaced


cdef inline int alignment_of(Tensor tensor) noexcept:
    cdef uintptr_t address = <uintptr_t>tensor.dl.data | 16
    return address & (~address + 1)


cdef bint are_identical(list reads) except -1:
    """The usual answer of Captures.unchanged(), with no Python frame."""
    if reads is None:
        return False
    try:
        for read, seen in reads:
            if read() is not seen:
                return False
    except Exception:
        return False
    return True


cdef Replay find_replay(Op op, list values, PyObject** slots, int place):
    cdef int64_t words[KEY_WORDS]
    cdef Py_ssize_t position, length = 1, first_setting = op.operand_count + 1
    cdef Tensor tensor
    words[0] = place
    for value in values:
        if type(value) is Tensor:
            tensor = <Tensor>value
            words[length] = <uintptr_t><void*>tensor.dtype
            words[length + 1] = tensor.dl.ndim << 8 | alignment_of(tensor)
            length += 2
            for position in range(2 * tensor.dl.ndim):
                words[length + position] = tensor.dl.shape[position]
            length += 2 * tensor.dl.ndim
        else:
            words[length] = <uintptr_t>Py_TYPE(value)
            length += 1
    length *= sizeof(int64_t)

    if op.captures is not None and not (are_identical(op.captures.reads) or op.captures.unchanged()):
        op.plans.clear()
        op.last_replay = None
    if (
        op.last_replay is not None
        and PyBytes_GET_SIZE(op.last_key) == length
        and memcmp(PyBytes_AS_STRING(op.last_key), words, length) == 0
    ):
        for position in range(len(op.last_settings)):
            if slots[first_setting + position] != PyTuple_GET_ITEM(op.last_settings, position):
                break
        else:
            return op.last_replay

    cdef bytes key = PyBytes_FromStringAndSize(<char*>words, length)
    cdef tuple settings = settings_of(op, slots) if first_setting < len(op.slot_names) else ()
    # True, 1 and 1.0 are equal as keys, and need not be as arguments.
    full_key = (key, settings, types_of(settings)) if settings else key
    cdef Replay replay = op.plans.get(full_key)
    if replay is None:
        replay = plan_call(op, values, parameters_of(op, slots), place)
        if len(op.plans) >= CACHED_PLANS:
            del op.plans[next(iter(op.plans))]
        op.plans[full_key] = replay
    op.last_replay, op.last_key, op.last_settings = replay, key, settings
    return replay


cdef object describe(Op op, object value, int place):
    if type(value) is not Tensor:
        return None if value is None else type(value)
    cdef Tensor tensor = <Tensor>value
    if tensor.dtype.packed:
        raise TypeError(f"{op.name} cannot address {tensor.dtype}, which is packed below a byte")
    if place != HOST and alignment_of(tensor) < tensor.dtype.alignment:
        raise BufferError(
            f"{summary(tensor)} starts at {<uintptr_t>tensor.dl.data:#x}, which the GPU cannot load as "
            f"{tensor.dtype}; copy it first, with from_dlpack(x, copy=True)"
        )
    return services["plans"].Array(tensor.shape, tensor.strides, tensor.dtype, alignment_of(tensor))


cdef Replay plan_call(Op op, list values, dict parameters, int place):
    cdef Py_ssize_t count = op.operand_count
    described = [describe(op, value, place) for value in values]
    out = described[count] if len(described) > count else None
    request = services["plans"].Request(tuple(described[:count]), parameters, out, None if place == HOST else place)
    plan = op.planner(request)
    if out is not None and plan.composite is None and len(plan.results) != 1:
        raise TypeError(f"{op.name} has {len(plan.results)} results, so it takes no out=")
    return Replay(op.name, plan, count)


for attribute in ("__signature__", "__doc__", "operands", "definition"):
    set_type_attribute(Op, attribute.encode(), DefinedLater(attribute))
# Calls use the C slot. Only torch.compile, which cannot trace compiled code, looks this one up.
set_type_attribute(Op, "__call__", services["traceable_call"])
