"""A file is either whole or as it was, whenever its writer is killed."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from kvgate.core.errors import CannotRun


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):  # on a full disk, what was written would keep it full
            partial.unlink()
        raise CannotRun(f"cannot write {path}: {error.strerror}") from None
