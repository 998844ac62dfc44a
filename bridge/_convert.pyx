# Built-in functions are called faster than Cython's own kind.
# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""Conversion: read an array, check it against its consumer, cast and copy if allowed and needed, order, build."""

from libc.stdint cimport uintptr_t
from dlbridge cimport _lookup
from dlbridge._accepts cimport Accepts, alignment_for, has_dtype, is_plain
from dlbridge._adapter cimport Adapter
from dlbridge._casting cimport cast, chosen_dtype, parse_dtypes
from dlbridge._copying cimport duplicate
from dlbridge._device cimport Device, as_device, on_cuda, on_host, same_place
from dlbridge._dtype cimport DType, as_dtype
from dlbridge._fallback cimport ArrayMethodAdapter, BufferAdapter, is_operand
from dlbridge._lease cimport Lease, lend_host_memory
from dlbridge._lookup cimport adapter_for, adapter_named, read_materialized, read_operand
from dlbridge._tensor cimport Tensor, alias, byte_count, is_shared, ranges_overlap, recycle, same_view, summary
from dlbridge.dlpack cimport DLDeviceType, kDLCPU, kDLCUDA, kDLCUDAManaged
from dlbridge.gpu cimport _streams
from dlbridge.gpu._ordering cimport ready_as_tensor, ready_for_framework
from dlbridge.gpu._streams cimport Stream, as_stream

from typing import Any

from dlbridge import tracing
from dlbridge._accepts import STANDARD_DTYPES
from dlbridge._dtype import CONVERTIBLE_FLOAT8_NAMES
from dlbridge._lookup import own_adapters, split_of, splitters as _splitters
from dlbridge.errors import CudaError, RefusalError, needs_copy, needs_move
from dlbridge.gpu import driver

cdef list listeners = tracing.listeners
cdef dict splitters = _splitters
cdef frozenset CASTABLE = frozenset((*STANDARD_DTYPES, "bfloat16", *CONVERTIBLE_FLOAT8_NAMES))
cdef Device HOST = as_device("cpu")
cdef object convert_nested = None
frame_switches = []  # interop's one function that sets this thread's frame watcher, and returns the last


cdef object swap_frame_watcher(object watcher):
    return frame_switches[0](watcher) if frame_switches else None


cdef object gradient_refusal():
    return RefusalError(
        "this tensor requires grad, and sharing it would cut the graph silently", "detach",
        "pass x.detach(), use torch.no_grad(), or give the function a gradient with dlbridge.wrap(..., backward=)",
    )


cdef Tensor read_or_copy(object array, Adapter source, object consumer, Device wanted, int* mode):
    if wanted is not None and type(consumer) is Stream and consumer is not _streams.UNORDERED:
        consumer = None  # that stream is of the wanted device, which the array may not be on
    try:
        return source.read(array, consumer)
    except BufferError as refusal:
        if mode[0] == NEVER:
            raise
        # What is loaded, or gathered by dlbridge, may be too large to hold twice.
        if not (isinstance(source, ArrayMethodAdapter) or type(array) in own_adapters):
            mode[0] = ALWAYS  # what the framework materialises is still to be copied into aligned memory
        return read_materialized(source, array, refusal)


cdef int check_copyable(Tensor tensor, str refusal) except -1:
    """Called before a copy is suggested, so that no error advises one that would fail."""
    if not (on_host(tensor.dl.device) or on_cuda(tensor.dl.device)):
        raise BufferError(
            f"{refusal}, and dlbridge cannot copy memory on {tensor.device}; "
            "copy it with its own framework first, as torch's x.cpu() does"
        )
    return 0


cdef Tensor as_handle(Tensor tensor, Stream stream):
    if stream is not None and on_cuda(tensor.dl.device):
        tensor = ready_as_tensor(tensor, stream)
    if listeners:
        tracing.emit("share", f"{summary(tensor)} from {tensor.source.name} to Tensor", byte_count(tensor))
    return tensor


cdef object missing_dtype(Tensor tensor, DType dtype, Adapter target):
    way_out = "take its bytes with dlbridge.from_dlpack(x).view('uint8')"
    if dtype is not tensor.dtype:
        way_out = "ask for another"
    elif dtype.name in CASTABLE and (on_host(tensor.dl.device) or on_cuda(tensor.dl.device)):
        way_out = f"convert it with dlbridge.astype, or {way_out}"
    return BufferError(f"{target.name} has no {dtype} dtype; {way_out}")


cdef bint is_managed(Tensor tensor) except -1:
    """Some frameworks show managed memory as device memory, and only the driver knows better."""
    if tensor.dl.device.device_type != kDLCUDA or tensor.extent.size == 0:
        return tensor.dl.device.device_type == kDLCUDAManaged
    try:
        return driver.locate(<uintptr_t>tensor.dl.data).type == "cuda_managed"
    except CudaError:
        return False


cdef int label_for(Tensor tensor, Adapter target, Device wanted) except -1:
    """The device type under which the target can take this memory where it is, or 0 if it has to move."""
    cdef Accepts accepts = target.accepts
    cdef int label = accepts.label(tensor.dl.device.device_type)
    if wanted is None:
        if label == 0 and accepts.label(kDLCUDAManaged) and is_managed(tensor):
            label = accepts.label(kDLCUDAManaged)
        if label == 0:
            check_copyable(tensor, f"{target.name} cannot hold this array")
            raise needs_move(f"{target.name} cannot hold memory on {tensor.device}", next(iter(accepts.devices)))
        return label
    if not accepts.label(wanted.dl.device_type):
        raise ValueError(f"{target.name} has no arrays on {wanted}; it has them on {', '.join(accepts.devices)}")
    if wanted.dl.device_type == kDLCPU and (on_host(tensor.dl.device) or is_managed(tensor)):
        return kDLCPU
    return label if same_place(tensor.dl.device, wanted.dl) else 0


def own_array(Tensor tensor not None) -> Any:
    """The framework's own array that the Tensor was made from, if it still is just this view; else None."""
    if tensor.origin is None or tensor.fixed_stream is not None:
        return None
    cdef Tensor current = adapter_for(tensor.origin).read(tensor.origin, None)
    return tensor.origin if same_view(current, tensor) and current.dtype is tensor.dtype else None


def may_overlap(first: object, second: object) -> bool:
    return ranges_overlap(read_operand(first, True), read_operand(second, True))


def may_move(Tensor tensor not None) -> bool:
    """Whether its framework could still move the memory, which an export would put a stop to."""
    return tensor.storage is not None and type(tensor.owner) is not Lease


def for_a_moment(Tensor tensor not None) -> Tensor:
    """A twin whose exports leave the memory free to move. They must be dropped within the call."""
    tensor.source.verify(tensor)
    cdef Tensor twin = alias(tensor)
    twin.storage = None
    return twin


def follows_its_framework(Tensor tensor not None) -> bool:
    """Whether it is ready on its framework's current stream, and not on one of its own."""
    return tensor.fixed_stream is None


def framework_of(array: object) -> "Source":
    """The adapter whose stream and allocator serve this array."""
    return (<Tensor>array).source if type(array) is Tensor else adapter_for(array)


cdef object deliver(Tensor tensor, Adapter target, int label, Stream stream):
    """Order the streams and make the target's array. For a framework the tensor must be ours alone, and is used up."""
    cdef Tensor lent
    if target.accepts is None:
        return as_handle(tensor, stream)
    if tensor.storage is not None:
        tensor.source.pin(tensor)
    if on_cuda(tensor.dl.device) and stream is not _streams.UNORDERED:
        lent = ready_for_framework(tensor, target, stream, label == kDLCPU)
        if lent is not tensor:
            built = build(lent, target, label)
            recycle(lent)
            return built
    return build(tensor, target, label)


cdef inline object build(Tensor tensor, Adapter target, int label):
    if listeners:
        tracing.emit("share", f"{summary(tensor)} from {tensor.source.name} to {target.name}", byte_count(tensor))
    tensor.dl.device.device_type = <DLDeviceType>label
    if label == kDLCPU:
        tensor.dl.device.device_id = 0
        if target.immutable:
            tensor.owner = lend_host_memory(tensor)
    if tensor.source is not target or not target.has_storage:  # such a framework relates the two arrays itself
        tensor.origin = None  # the consumer needs the memory, not the source's array and its autograd graph
    return target.build(tensor)


cdef tuple view_key(Tensor tensor, object purpose):
    """Equal for tied weights, which stay tied when they are copied."""
    return (
        <uintptr_t>tensor.dl.data, tensor.shape, tensor.strides, tensor.dtype.name, tensor.device,
        None if on_host(tensor.dl.device) else tensor.source, tensor.fixed_stream, purpose,
    )


cdef Tensor copy_for(
    Tensor tensor, Adapter target, DType dtype, str reason, Device device, Stream consumer, dict copies
):
    """A copy on `device`, or else a cast to `dtype` where the tensor is. `copies` remembers them, if it is a dict."""
    key = None if copies is None or tensor.extent.size == 0 else view_key(tensor, reason is None)
    if key is not None and key in copies:
        return copies[key][0]
    cdef Accepts accepts = target.accepts
    cdef bint row_major = accepts is not None and accepts.strides == "row-major"
    cdef Adapter allocator = target if target.has_streams else None
    cdef Stream stream = consumer if target.has_streams or accepts is None else None
    cdef Tensor copy
    if reason is not None:
        copy = duplicate(tensor, reason, device, "C" if row_major else None, allocator, stream)
    elif device is None or same_place(tensor.dl.device, device.dl):
        copy = cast(tensor, dtype, row_major, allocator, stream)
    else:  # it is yet to move
        copy = cast(tensor, dtype, row_major, None, None)
    if key is not None:
        copies[key] = copy, tensor  # so that its address is not used again
    return copy


cdef bint keeps_its_dtype(object array, object dtypes) except -1:
    """Asked of a framework's own array, which need not be one that dlbridge can read."""
    try:
        own = as_dtype(array.dtype)
    except (AttributeError, TypeError):
        return type(dtypes) is dict and hasattr(array, "dtype") and getattr(array.dtype, "isnative", True)
    return chosen_dtype(dtypes, own) is own


cdef inline int plain_label(Tensor tensor, Accepts accepts, bint allow_readonly) except -1:
    """The label of a tensor that needs no adjust(), as most do not; else 0."""
    cdef int label = accepts.label(tensor.dl.device.device_type)
    if label != <int>tensor.dl.device.device_type or not has_dtype(accepts, tensor.dtype):
        return 0
    return label if is_plain(accepts, tensor) or accepts.objection(tensor, allow_readonly) is None else 0


cdef object prepare(
    object array, Adapter source, Adapter target, int mode, Device wanted, Stream consumer, bint allow_readonly,
    object dtypes, dict copies, int* label
):
    """A Tensor that the target can take, and the device type to present it as."""
    if source is target and mode != ALWAYS and consumer is None and (dtypes is None or keeps_its_dtype(array, dtypes)):
        if wanted is None or same_place(source.read(array, None).dl.device, wanted.dl):
            label[0] = FINISHED
            return array
    cdef Tensor tensor = take(
        array, source, target if consumer is None and target.has_streams else consumer, wanted, &mode
    )
    if mode != ALWAYS and wanted is None and dtypes is None and target.accepts is not None:
        label[0] = plain_label(tensor, target.accepts, allow_readonly)
        if label[0]:
            return tensor
    return adjust(tensor, target, mode, wanted, consumer, allow_readonly, dtypes, copies, label)


cdef object adjust(
    Tensor tensor, Adapter target, int mode, Device wanted, Stream consumer, bint allow_readonly, object dtypes,
    dict copies, int* label
):
    """Cast, copy or refuse what the target cannot take as it is."""
    cdef Accepts accepts = target.accepts
    cdef DType dtype
    cdef str reason = None
    cdef bint copied = False
    dtype = tensor.dtype if dtypes is None else chosen_dtype(dtypes, tensor.dtype)
    if accepts is not None and not has_dtype(accepts, dtype):
        raise missing_dtype(tensor, dtype, target)
    if dtype is not tensor.dtype:
        if mode == NEVER:
            reason = f"{summary(tensor)} is asked for as {dtype}"
            check_copyable(tensor, reason)
            raise needs_copy(reason)
        tensor, mode, copied = copy_for(tensor, target, dtype, None, wanted, consumer, copies), IF_NEEDED, True
    label[0] = 0
    if accepts is not None:
        label[0] = accepts.label(tensor.dl.device.device_type)
        if label[0] == 0 or wanted is not None:
            label[0] = label_for(tensor, target, wanted)
        if label[0] and not is_plain(accepts, tensor):
            reason = accepts.objection(tensor, allow_readonly)
            if reason is not None and (mode == NEVER or listeners):
                reason = reason.format(tensor, accepts, alignment_for(accepts, tensor))
        if label[0] == kDLCPU and on_cuda(tensor.dl.device):
            reason = reason or driver.objection_to_host_access(tensor.dl.device.device_id)
    if label[0] == 0 and wanted is not None and not same_place(tensor.dl.device, wanted.dl):
        reason = f"it is asked for on {wanted}"
    if reason is not None or mode == ALWAYS:
        target.check_consumable(tensor)
        if mode == NEVER:
            reason = f"{target.name} cannot share {summary(tensor)}: {reason}"
            check_copyable(tensor, reason)
            if label[0] and accepts.objection(tensor, allow_readonly) and not accepts.objection(tensor, True):
                raise needs_copy(reason, otherwise="allow_readonly=True to promise no writes")
            raise needs_copy(reason)
        wanted = HOST if label[0] == kDLCPU else wanted
        tensor, copied = copy_for(tensor, target, dtype, reason or "copy=True", wanted, consumer, copies), True
        if accepts is not None:
            label[0] = accepts.label(tensor.dl.device.device_type)
    if copied and accepts is not None and tensor.source is target and tensor.fixed_stream is None:
        label[0] = FINISHED
        return tensor.origin
    return tensor


cdef object share_memory(
    object array, Adapter source, Adapter target, object copy, object device, object stream, bint allow_readonly,
    object dtypes
):
    cdef Stream consumer = None if stream is None else as_stream(stream)
    cdef int label
    cdef Tensor tensor
    built = prepare(
        array, source, target, copy_mode(copy), None if device is None else as_device(device), consumer,
        allow_readonly, dtypes, None, &label,
    )
    if label != FINISHED:
        tensor, built = <Tensor>built, None
        if is_shared(tensor) and target.accepts is not None:
            tensor = alias(tensor)
        built = deliver(tensor, target, label, consumer)
        recycle(tensor)
    if target.immutable and (device is not None or copy is not False):
        return target.place(built, device, array)
    return built


cdef inline object share_plainly(object array, Adapter source, Adapter target, int mode, bint allow_readonly):
    """share_memory() with no dtype, device or stream, for another framework. It saves a twentieth of the call."""
    cdef Tensor tensor = take(array, source, target if target.has_streams else None, None, &mode)
    cdef int label = plain_label(tensor, target.accepts, allow_readonly)
    if label == 0 or mode == ALWAYS:
        built = adjust(tensor, target, mode, None, None, allow_readonly, None, None, &label)
        if label == FINISHED:
            return built
        tensor, built = <Tensor>built, None
    if is_shared(tensor):
        tensor = alias(tensor)
    built = deliver(tensor, target, label, None)
    recycle(tensor)
    return built


cdef inline bint is_container_type(Adapter source) noexcept:
    return source.accepts is None and isinstance(source, BufferAdapter) and (<BufferAdapter>source).is_container


cdef object share_any(
    object value, Adapter target, object copy, object device, object stream, bint allow_readonly, object dtype
):
    """Convert an array, or those in a container."""
    cdef Adapter source
    cdef bint is_usual = copy is False or (copy is None and not target.immutable)
    if is_usual and dtype is None and device is None and stream is None and not frames_are_watched():
        source = adapter_for(value)
        if source is target:
            return value
        if target.accepts is not None and not is_container_type(source):
            return share_plainly(value, source, target, copy_mode(copy), allow_readonly)
    return share_with_keywords(value, target, copy, device, stream, allow_readonly, dtype, None)


cdef object share_with_keywords(
    object value, Adapter target, object copy, object device, object stream, bint allow_readonly, object dtype,
    object like
):
    """`like` is given if it is sharded, or a container."""
    global convert_nested
    cdef Adapter source
    watcher = pause_watcher()
    try:
        source = adapter_for(value)
        dtypes = None if dtype is None else parse_dtypes(dtype)
        if not is_container_type(source) and (like is None or split_of(value) is None):
            return share_memory(value, source, target, copy, device, stream, allow_readonly, dtypes)
        if convert_nested is None:
            from dlbridge._nested import convert_nested  # it imports this module
        return convert_nested(value, target, copy, device, stream, allow_readonly, dtypes, like)
    finally:
        resume_watcher(watcher)


cdef object share(object array, Adapter target, object copy, object device, object stream, bint allow_readonly):
    return share_any(array, target, copy, device, stream, allow_readonly, None)


cdef Adapter target_like(object like):
    cdef Adapter target = adapter_for(like)
    if target.accepts is not None:
        return target
    if type(like) is not Tensor and not is_operand(like):
        raise TypeError(f"like must be an array, not {type(like).__name__}")
    return _lookup.TENSOR_ADAPTER


def from_dlpack(
    x: object, /, *, copy: bool | None = False, dtype: object = None, device: object = None, stream: object = None,
    bint allow_readonly=False,
) -> Any:
    """A Tensor over any array, DLPack capsule or buffer, or each in a container. The keywords are `convert`'s."""
    cdef int mode = NEVER
    cdef Adapter source
    if copy is False and dtype is device is stream is None and not listeners and not frames_are_watched():
        source = adapter_for(x)
        if not is_container_type(source):
            return take(x, source, None, None, &mode)
    return share_any(x, _lookup.TENSOR_ADAPTER, copy, device, stream, allow_readonly, dtype)


def convert(
    x: object, /, framework: str | None = None, *, like: object = None, copy: bool | None = False,
    dtype: object = None, device: object = None, stream: object = None, bint allow_readonly=False,
) -> Any:
    """The memory of `x` as an array of the named framework, or of the framework that `like` belongs to.

    x: an array, or nested mappings, lists, tuples and dataclasses, in which other values stay as they are.
    like: if it and x are sharded, the result has its sharding. For a container it may be one of the same structure.
    copy: False never copies, None copies only if it must, True always does.
    dtype: a dtype, or a mapping such as {"int64": "int32"}. A cast needs a copy, and an integer must fit.
    device: None stays in place. Another device needs a copy.
    stream: the stream to make the memory ready on. None is the consumer's current one; -1 orders nothing.
    allow_readonly: a promise not to write, so that torch and CuPy may share read-only memory.
    """
    if (framework is None) == (like is None) or not (like is not None or isinstance(framework, str)):
        raise TypeError("convert takes either a framework's name or like=, an array of that framework")
    cdef Adapter target = adapter_named(framework) if like is None else adapter_for(like)
    if like is None:
        if target.accepts is None:
            raise ValueError(f"{framework} is a producer only; dlbridge cannot make its arrays")
    elif is_container_type(target) and is_container_type(adapter_for(x)):
        return share_with_keywords(x, None, copy, device, stream, allow_readonly, dtype, like)
    else:
        target = target if target.accepts is not None else target_like(like)
        if splitters.get(type(like), ...) is not None and split_of(like) is not None:
            return share_with_keywords(x, target, copy, device, stream, allow_readonly, dtype, like)
    return share_any(x, target, copy, device, stream, allow_readonly, dtype)
