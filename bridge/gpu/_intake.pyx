"""Streams of our own, to name to a producer whose stream is unknown.

Asked for the default stream, a producer that is capturing a graph would end its capture. Asked for one of these,
it only draws that stream into the capture, where we can see it and refuse.
"""

from dlbridge.gpu cimport _streams
from dlbridge.gpu._streams cimport Stream, capture_of, new_stream, order

import collections

from dlbridge.gpu import driver

cdef object idle = collections.defaultdict(collections.deque)  # by device


class HiddenCaptureError(BufferError):
    """Asking the producer for a copy instead would end the capture too."""


cdef object refusal(str producer):
    return HiddenCaptureError(
        f"a graph is being captured, and this {producer} does not show its stream; "
        "pass dlbridge.from_dlpack(x, stream=s), where s is the stream that its framework works on"
    )


cdef Stream take_intake(str producer, int device_id):
    if capture_of(_streams.LEGACY, device_id):  # the producer may be on either side, and any guess ends the capture
        raise refusal(producer)
    streams = idle[device_id]
    if streams and not capture_of(streams[0], device_id):
        return streams.popleft()
    return new_stream(driver.create_stream(device_id), None)


cdef int pass_to_default_stream(Stream intake, str producer, int device_id) except -1:
    if not order(intake, device_id, _streams.LEGACY, device_id, "the producer shows no stream"):
        raise refusal(producer)
    return 0


cdef int put_back(Stream intake, int device_id) except -1:
    idle[device_id].append(intake)
    return 0
