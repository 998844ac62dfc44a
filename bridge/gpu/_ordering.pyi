from contextlib import AbstractContextManager
from typing import Any

from dlbridge._tensor import Source
from dlbridge.gpu._streams import Stream

def producer_stream(stated: object, device_id: int) -> object: ...
def on_stream(framework: Source, stream: Stream, device_id: int) -> AbstractContextManager[Any]: ...
