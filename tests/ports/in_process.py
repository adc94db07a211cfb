"""Run a command without a new Python, which would spend seconds on importing torch."""

import signal
import sys
from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from kvgate.cli import main, running


def kvgate_here(*arguments, cwd, pool=None):
    """Returns click's result. With `pool`, the command uses that, and starts no worker.

    The pool's worker stays in its own folder, so a target's path must then be absolute.
    """
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        patch.setattr(sys, "path", [*sys.path])
        if pool:
            patch.setattr(running.Options, "pool", lambda options: nullcontext(pool))
        try:
            return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
