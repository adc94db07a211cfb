"""Write a file so that a writer who is killed leaves either the old file or the whole new one."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from kvgate.core.errors import CannotRun


def write_atomically(path: Path, data: bytes, is_private: bool = False) -> None:
    """With `is_private`, only the file's owner can read it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(0o600 if is_private else 0o666)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):  # the partial file would keep a full disk full
            partial.unlink()
        raise CannotRun(f"cannot write {path}: {error.strerror}") from None
