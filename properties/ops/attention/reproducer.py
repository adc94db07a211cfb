"""Write a failure as a stand-alone script, in the first of these forms that shows it.

1. The script calls another project's function on literal tensors, and needs only that project.
2. The script calls the target's methods on a batch of literal tensors.

Neither form can show a failure that compares runs, needs a huge pool, or is only statistical.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.core.verdict import SYMPTOMS, Failure
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped

from .backend import Backend
from .batch import Batch
from .case import Case
from .checks.step import Step
from .judge.bounds import expect
from .literals import HELPER, MAX_ELEMENTS, Unwritable, literal

MAX_BYTES = 60_000  # An issue tracker takes about this much in one comment.
_FATAL = ("crashed", "hung")
_ADAPTER_MODULES = ("kvgate.adapters.", "kvgate.engines.peer")  # the callers of a peer's functions
_BEST_DEVICE = '"cuda" if torch.cuda.is_available() else "cpu"'
_PREAMBLE = "from math import inf, nan\n\nimport torch\n\ndevice, gap = {device}, {gap}\n"
_INTERPRET = """\
if device == "cpu":  # Triton's own interpreter miscomputes bf16 and fp8
    import kvgate.interpreter

    kvgate.interpreter.enable()
"""


def script(tested: BackendUnderTest, target: Any, case: Case, failure: Failure) -> str | None:
    """Return the script, or None. `target` has a `name`, a `source` and any peer's `package`."""
    if not isinstance(case, Case) or not (case.against_the_oracle or case.property == "write"):
        return None
    if failure.statistical or case.fp8_output or case.has_hazard_of_kind("addresses"):
        return None
    large = case.excerpt or case.property == "serving_sizes"
    if case.stands_for_more_sequences or (large and case.elements > MAX_ELEMENTS):
        return None
    if tested.capabilities.reads_new_kv and case.quantized and failure.row:
        return None  # Two answers are right, and a script holds only one.
    gap = "nan" if "nan_padding" in case.hazards else "-64.0"
    preamble = _PREAMBLE.format(device=_BEST_DEVICE, gap=gap)
    if "triton" in sys.modules and tested.device == "cpu":
        preamble += _INTERPRET
    for form in (_peer_call, _batch_call):
        with suppress(Unwritable, Stopped, Inconclusive):
            imports, body = form(tested, target, case, failure)
            text = f"{preamble}\n{imports}\n{HELPER}\n\n{body}"
            if len(text) <= MAX_BYTES and _shows(tested, case, failure, text):
                return text
    return None


def _shows(tested: BackendUnderTest, case: Case, failure: Failure, text: str) -> bool:
    """Return whether the script fails as the case did. Trust one that would kill this process."""
    if failure.code in _FATAL or (failure.code == "raised" and tested.device != "cpu"):
        return True
    text = text.replace(_BEST_DEVICE, repr(tested.device))
    try:
        tested.call(case, lambda: exec(compile(text, "script", "exec"), {}))
    except Stopped as stop:
        checked = SYMPTOMS[failure.code] in ("output", "lse", "write")
        asserted = stop.failure.message.startswith("AssertionError: kernel:")
        alike = (stop.failure.code, stop.failure.location) == (failure.code, failure.location)
        return asserted if checked else alike
    except CannotRun:
        pass
    return False


def _oracles_step(tested: BackendUnderTest, case: Case) -> Step:
    """Return the case's step, after the oracle has written its cache."""
    oracle = Backend()
    oracle.capabilities = dataclasses.replace(tested.capabilities, forward_writes_cache=False)
    step = Step(BackendUnderTest(oracle, oracle.capabilities, tested.device), case)
    return step.run(attend=False)


def _row_check(truth: Step, failure: Failure, at: tuple[int, int], got: str) -> str:
    """Return source that compares the expression `got` with the right row at (token, head)."""
    expected = expect(truth.stored_problem, truth.capabilities.precision)
    wanted, limit = expected.output, expected.limit
    if failure.code == "wrong-lse":
        wanted, limit = expected.lse, expected.lse_limit
    return (
        "\n# The float64 answer, and the most that rounding can explain.\n"
        f"expected = {literal(wanted[at])}\nlimit = {literal((limit[at] * 1.01).bfloat16())}\n"
        f"got = {got}.double()\n"
        "right = (got == expected) | ((got - expected).abs() <= limit)\n"
        'assert right.all(), f"kernel: {got}, expected: {expected}"\n'
    )


def _cache_check(truth: Step, got: str, name: str) -> str:
    return (
        f"\nexpected = {literal(truth.placed.tensors[name].contiguous())}.double()\n"
        f"got = {got}.double().reshape(expected.shape)\n"
        "wrong = ((got != expected) & ~(got.isnan() & expected.isnan())).nonzero()\n"
        f'assert not len(wrong), f"kernel: {name} is wrong at {{wrong[:4].tolist()}}"\n'
    )


def _batch_call(
    tested: BackendUnderTest, target: Any, case: Case, failure: Failure
) -> tuple[str, str]:
    """Return the imports and the body of a script that calls the target's methods."""
    step, symptom = Step(tested, case), SYMPTOMS[failure.code]
    defaults = {field.name: field.default for field in dataclasses.fields(Batch)}
    body = "import kvgate\n\n" if case.row_format else ""
    arguments = views = ""
    for name, x in vars(step.placed.batch).items():
        if case.latent and name in ("value", "value_cache"):
            views += f"{name} = {name.replace('value', 'key')}[..., :{x.shape[-1]}]\n"
        elif isinstance(x, Tensor):
            body += f"{name} = {literal(x)}\n"
        if x is not defaults[name]:
            arguments += f"    {name}={name if isinstance(x, Tensor) else literal(x)},\n"
    body += f"{views}batch = Batch(\n{arguments})\n"
    body += f"backend = load({target.name!r}, {target.source!r})\nbackend.update_cache(batch)\n"
    if case.property != "write" or tested.capabilities.forward_writes_cache:
        body += "result = backend.forward(batch)\n"
    if symptom in ("output", "lse") and failure.row:
        body += "result = result if isinstance(result, (tuple, list)) else [result]\n"
        got = "result[1]" if symptom == "lse" else "(output if result[0] is None else result[0])"
        at = step.problem.token(failure.row), failure.row.head
        body += _row_check(_oracles_step(tested, case), failure, at, f"{got}{list(at)}")
    if symptom == "write":
        for name in ("key_cache", "value_cache"):
            body += _cache_check(_oracles_step(tested, case), name, name)
    return "from kvgate import Batch\nfrom kvgate.adapters.loading import load\n", body


class _PeerCall(NamedTuple):
    module: str
    name: str
    sources: dict[str, str]  # each argument as Python source, as it was before the call
    arguments: dict[str, Any]


def _record(package: str, calls: list[_PeerCall], function: Callable[[], Any]) -> Any:
    """Run `function`, and add to `calls` each call from an adapter to a function of `package`."""

    def watch(frame: FrameType, event: str, returned: Any) -> None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        caller = str(frame.f_back and frame.f_back.f_globals.get("__name__"))
        called = frame.f_globals.get(name)
        if module.split(".")[0] != package or not caller.startswith(_ADAPTER_MODULES):
            return
        if event == "call" and getattr(called, "__code__", None) is frame.f_code:
            assert callable(called)
            parameters = inspect.signature(called).parameters.values()
            given = {
                p.name: frame.f_locals[p.name]
                for p in parameters
                if frame.f_locals[p.name] is not p.default and p.kind != p.VAR_KEYWORD
            }
            with suppress(Unwritable):
                sources = {key: literal(x, "peer") for key, x in given.items()}
                calls.append(_PeerCall(module, name, sources, given))
        elif event == "return" and calls and calls[-1].name == name:
            calls[-1].arguments["result"] = returned

    sys.setprofile(watch)
    try:
        return function()
    finally:
        sys.setprofile(None)


def _peer_call(
    tested: BackendUnderTest, target: Any, case: Case, failure: Failure
) -> tuple[str, str]:
    """Return the imports and the body of a script that calls the other project's function."""
    if target.package is None or failure.code in _FATAL:
        raise Unwritable
    step, calls = Step(tested, case), list[_PeerCall]()
    attends, batch = case.property != "write", step.placed.batch
    run = step.update_and_forward if attends else lambda: tested.backend.update_cache(batch)
    with suppress(Stopped):
        returned = step.call(lambda: _record(target.package, calls, run))
        if attends:
            step.keep_results(returned)
    for call in reversed(calls):
        if (check := _check_of(step, failure, call)) is not None:
            tensors = [name for name in call.sources if isinstance(call.arguments[name], Tensor)]
            body = "".join(f"{name} = {call.sources[name]}\n" for name in tensors)
            given = (f"    {n}={n if n in tensors else x},\n" for n, x in call.sources.items())
            body += f"result = peer.{call.name}(\n{''.join(given)})\n"
            return f"import {call.module} as peer\n", body + check
    raise Unwritable


def _check_of(step: Step, failure: Failure, call: _PeerCall) -> str | None:
    """Return source that shows the failure in this call's tensors, or None if none holds it."""
    symptom = SYMPTOMS[failure.code]
    tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
    if symptom in ("raised", "bounds"):
        return ""  # The call itself fails.
    if symptom == "write":
        cache = "value_cache" if "value" in failure.message else "key_cache"
        for name, x in tensors.items():
            if x.data_ptr() == getattr(step.placed.batch, cache).data_ptr():
                return _cache_check(_oracles_step(step.tested, step.case), name, cache)
    if symptom == "output" and failure.row and step.attended:
        at = token, head = step.problem.token(failure.row), failure.row.head
        wrong_row = step.returned[at].nan_to_num(1e30)
        # Look for that row first in tensors with names such as `o`, `out` and `result`.
        for name in sorted(tensors, key=lambda name: not name.startswith(("o", "r"))):
            if tensors[name].shape[1:] == step.returned.shape[1:]:
                rows = tensors[name][:, head].cpu().double().nan_to_num(1e30)
                if found := (rows == wrong_row).all(-1).nonzero()[:, 0].tolist():
                    got = f"{name}[{token if token in found else found[0]}, {head}]"
                    return _row_check(_oracles_step(step.tested, step.case), failure, at, got)
    return None
