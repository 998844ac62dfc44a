from typing import final

TYPE_NAMES: dict[int, str]

@final
class Device:
    """Interned; equal to its own name, and hashed like it."""

    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int: ...

def as_device(device: object) -> Device: ...
