"""A failure as a program of its own, in the plainer of two forms that shows it.

1. Another project's own function, called on literal tensors. It needs only torch and that project.
2. The target's methods, called on a batch of literal tensors.

Relations, huge pools and statistical failures have neither.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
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

MAX_BYTES = 60_000  # what an issue tracker takes in one comment
_FATAL = ("crashed", "hung")
_ADAPTER_MODULES = ("kvgate.adapters.", "kvgate.engines.peer")  # the callers of a peer's functions
_INTERPRET = """\
if device == "cpu":  # Triton's own interpreter miscomputes bf16 and fp8
    import kvgate.interpreter

    kvgate.interpreter.enable()
"""


def script(tested: BackendUnderTest, target: Any, case: Case, failure: Failure) -> str | None:
    """`target` has the `name` and the `source` to load, and any `package` that it adapts."""
    if not isinstance(case, Case) or not (case.against_the_oracle or case.property == "write"):
        return None
    simple = not failure.statistical and not case.fp8_output
    large = case.excerpt or case.property == "serving_sizes"
    if case.copies > 1 or (large and case.elements > MAX_ELEMENTS):
        return None
    if tested.capabilities.reads_new_kv and case.quantized and failure.row:
        return None  # two answers are right, and a script holds only one
    if simple and not case.has_hazard_of_kind("addresses"):
        for form in (_peer_call, _batch_call):
            with suppress(Unwritable, Stopped, Inconclusive):
                imports, body = form(tested, target, case, failure)
                text = _preamble(tested, case) + imports + "\n" + HELPER + "\n\n" + body
                if len(text) <= MAX_BYTES and _shows(tested, case, failure, text):
                    return text
    return None


def _preamble(tested: BackendUnderTest, case: Case) -> str:
    gap = "nan" if "nan_padding" in case.hazards else "-64.0"
    triton = "triton" in sys.modules and tested.device == "cpu"
    return (
        "from math import inf, nan\n\nimport torch\n\n"
        f'device, gap = "cuda" if torch.cuda.is_available() else "cpu", {gap}\n'
        + (_INTERPRET if triton else "")
        + "\n"
    )


def _shows(tested: BackendUnderTest, case: Case, failure: Failure, text: str) -> bool:
    """Run it. One that would bring this process down is taken on trust."""
    if failure.code in _FATAL or (failure.code == "raised" and tested.device != "cpu"):
        return True
    text = text.replace('"cuda" if torch.cuda.is_available() else "cpu"', repr(tested.device))
    try:
        tested.call(case, lambda: exec(compile(text, "script", "exec"), {}))
    except Stopped as stop:
        checked = SYMPTOMS[failure.code] in ("output", "lse", "write")
        asserted = stop.failure.message.startswith("AssertionError: kernel:")
        alike = (stop.failure.code, stop.failure.location) == (failure.code, failure.location)
        return asserted if checked else alike
    except CannotRun:
        return False
    return False


def _truth(tested: BackendUnderTest, case: Case) -> Step:
    """The step, with the oracle's write done."""
    oracle = Backend()
    oracle.capabilities = dataclasses.replace(tested.capabilities, forward_writes_cache=False)
    return Step(BackendUnderTest(oracle, oracle.capabilities, tested.device), case).run(
        attend=False
    )


def _row(case: Case, failure: Failure) -> tuple[int, int]:
    assert failure.row is not None
    seq, query, head = failure.row.seq, failure.row.query, failure.row.head
    return sum(queries for queries, _ in case.seqs[:seq]) + query, head


def _row_check(truth: Step, failure: Failure, got: str) -> str:
    at, expected = _row(truth.case, failure), expect(truth.stored, truth.capabilities.precision)
    pair = expected.output, expected.limit
    wanted, limit = (expected.lse, expected.lse_limit) if failure.code == "wrong-lse" else pair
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
    fields = vars(Step(tested, case).placed.batch)
    optional = {field.name: field.default for field in dataclasses.fields(Batch)}
    views = ("value", "value_cache") if case.latent else ()
    body = "".join(
        f"{name} = {literal(x)}\n"
        for name, x in fields.items()
        if isinstance(x, Tensor) and name not in views
    )
    body += "".join(
        f"{n} = {n.replace('value', 'key')}[..., :{fields[n].shape[-1]}]\n" for n in views
    )
    given = (
        f"    {n}={n if isinstance(x, Tensor) else literal(x)},\n"
        for n, x in fields.items()
        if x is not optional.get(n, ())
    )
    body += f"batch = Batch(\n{''.join(given)})\n"
    body += f"backend = load({target.name!r}, {target.source!r})\nbackend.update_cache(batch)\n"
    if case.row_format:
        body = "import kvgate\n\n" + body
    symptom = SYMPTOMS[failure.code]
    if case.property != "write" or tested.capabilities.forward_writes_cache:
        body += "result = backend.forward(batch)\n"
    if symptom in ("output", "lse") and failure.row:
        body += "result = result if isinstance(result, (tuple, list)) else [result]\n"
        got = "result[1]" if symptom == "lse" else "(output if result[0] is None else result[0])"
        body += _row_check(_truth(tested, case), failure, f"{got}{list(_row(case, failure))}")
    for name in ("key_cache", "value_cache") if symptom == "write" else ():
        body += _cache_check(_truth(tested, case), name, name)
    return "from kvgate import Batch\nfrom kvgate.adapters.loading import load\n", body


class _Call(NamedTuple):
    module: str
    name: str
    sources: dict[str, str]  # of the arguments, as they were before the call
    arguments: dict[str, Any]


def _record(package: str, calls: list[_Call], function: Callable[[], Any]) -> Any:
    """Note each call that an adapter makes to a top-level function of the peer."""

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
                calls.append(_Call(module, name, sources, given))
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
    package = target.package
    if package is None or failure.code in _FATAL:
        raise Unwritable
    step, calls = Step(tested, case), list[_Call]()
    attends = case.property != "write"
    batch = step.placed.batch
    run = step.update_and_forward if attends else lambda: tested.backend.update_cache(batch)
    with suppress(Stopped):
        returned = step.call(lambda: _record(package, calls, run))
        if attends:
            step.take(step.or_output(returned))
    for call in reversed(calls):
        if (check := next(_checks(tested, step, failure, call), None)) is not None:
            tensors = [name for name in call.sources if isinstance(call.arguments[name], Tensor)]
            body = "".join(f"{name} = {call.sources[name]}\n" for name in tensors)
            given = (f"    {n}={n if n in tensors else x},\n" for n, x in call.sources.items())
            body += f"result = peer.{call.name}(\n{''.join(given)})\n"
            return f"import {call.module} as peer\n", body + check
    raise Unwritable


def _checks(tested: BackendUnderTest, step: Step, failure: Failure, call: _Call) -> Iterator[str]:
    """Source that shows the failure in what this call returned or changed."""
    symptom, case = SYMPTOMS[failure.code], step.case
    tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
    if symptom in ("raised", "bounds"):
        yield ""
    if symptom == "write":
        part = "value_cache" if "value" in failure.message else "key_cache"
        for name, x in tensors.items():
            if x.data_ptr() == getattr(step.placed.batch, part).data_ptr():
                yield _cache_check(_truth(tested, case), name, part)
    if symptom == "output" and failure.row and step.attended:
        at = _row(case, failure)
        row = step.returned[at].nan_to_num(1e30)
        for name, x in sorted(tensors.items(), key=lambda item: item[0][0] not in "or"):
            if x.shape[1:] == step.returned.shape[1:]:
                same = (x[:, at[1]].cpu().double().nan_to_num(1e30) == row).all(-1).nonzero()[:, 0]
                for token in sorted(same.tolist(), key=lambda token: token != at[0])[:1]:
                    yield _row_check(_truth(tested, case), failure, f"{name}[{token}, {at[1]}]")
