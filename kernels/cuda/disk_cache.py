"""Compiled kernels on disk. The cache is disposable: any fault in it costs only a recompile."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DLBRIDGE_CACHE_DIR") or Path(user_cache, "dlbridge"))


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _digest(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def read(name: str) -> tuple[bytes, tuple[str, ...]] | None:
    """The compiled image and its symbols, or None if the entry is missing or damaged."""
    try:
        entry = (folder() / name).read_bytes()
    except OSError:
        return None
    body = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] != _digest(name, body):
        return None
    symbols, _, image = body.partition(b"\n")
    return image, tuple(symbols.decode().split())


def write(name: str, image: bytes, symbols: tuple[str, ...]) -> None:
    body = " ".join(symbols).encode() + b"\n" + image
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renamed into place, so that another process never reads half an entry.
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(_digest(name, body) + body)
            draft.replace(folder() / name)
