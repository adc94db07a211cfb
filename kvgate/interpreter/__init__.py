"""Triton's interpreter, corrected to compute what a GPU computes, and watched by a sanitizer.

Everything that hooks Triton's private internals lives in this package.
"""

import importlib.util
import os
from contextlib import suppress
from functools import cache

from kvgate.core.errors import CannotRun

# These modules are installed in this order, because a later one wraps the hooks of an earlier one.
_PARTS = ("numerics", "language", "branches", "launch", "autotune", "shortcuts", "sanitizer")
_enabled = False


def is_enabled() -> bool:
    return _enabled


def enable_if_installed() -> None:
    """Call `enable` if Triton is installed. An error is put off until a kernel is launched."""
    if importlib.util.find_spec("triton") is not None:
        with suppress(CannotRun):
            enable()


@cache
def enable() -> None:
    """Run every Triton kernel of this process on the CPU, even one that is already defined."""
    global _enabled
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    try:
        for name in _PARTS:
            importlib.import_module(f"kvgate.interpreter.{name}").install()
        from kvgate.interpreter import selfcheck

        wrong = selfcheck.failures()
    except Exception as error:
        wrong = [repr(error)]
    if not wrong:
        _enabled = True
        return

    def refuse(*_: object) -> None:
        raise CannotRun(
            f"Triton {triton.__version__}'s interpreter cannot be corrected ({', '.join(wrong)}). "
            "Install Triton 3.6 to 3.9, or use a GPU."
        )

    # A caller may catch the error and go on. Its kernels must then refuse to run, and not be wrong.
    triton.runtime.KernelInterface.__getitem__ = refuse
    refuse()
