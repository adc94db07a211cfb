"""Plant a fault in an engine that is already loaded, and see what a trace and its script do."""

import importlib
import inspect
import runpy
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from types import CodeType

from kvgate.engines.driving import without_collecting
from kvgate.properties import operations
from tests import helpers
from tests.helpers import ROOT

PEERS = ROOT / ".venv/peers"


def functions_in(code):
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from functions_in(each)


@contextmanager
def with_fault(fault):
    """Give one function of a loaded engine its faulty code, which is faster than a new process."""
    path, old, new = fault
    text = (PEERS / path).read_text()
    line = text[: text.index(old)].count("\n") + 1
    edited = compile(text.replace(old, new), str(PEERS / path), "exec")
    earlier = (each for each in functions_in(edited) if each.co_firstlineno <= line)
    code = [each for each in earlier if "<" not in each.co_qualname][-1]
    module = importlib.import_module(".".join(path.with_suffix("").parts))
    function = inspect.unwrap(attrgetter(code.co_qualname)(module))
    function = getattr(function, "__func__", function)  # for a classmethod
    sound, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = sound


def what_a_script_raises(script, flag, folder):
    """Run a script as it is, except that its engine gets one more flag."""
    path = folder / "script.py"
    path.write_text(script.replace("\nflags = [\n", f"\nflags = [{flag!r},\n"))
    try:
        with without_collecting():
            runpy.run_path(str(path))
    except AssertionError as error:
        return str(error)
    return None


def before_and_after_a_fix(tested, case, fault, run_script):
    """Return the status, the cause and whether the script fails, with the fault and without."""
    operation, results, script = operations.of(case), [], None
    for context in (with_fault(fault), nullcontext()):
        with context:
            verdict, cause = helpers.verdict(tested.backend, case), None
            for failure in verdict.failures:
                cause = operation.explain(tested, case, failure, [], []).cause
                script = operation.script(tested, case, failure, None)
            assert "import kvgate" not in script and "from kvgate" not in script
            results.append((verdict.status, cause, bool(run_script(script))))
    return results
