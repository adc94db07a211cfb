"""A definition's own reference must compute what the oracle does.

The gate judges a solution against the oracle. That says nothing about a definition whose reference
has a window, a softcap or another base for its LSE, so such a definition is refused.
"""

from collections.abc import Iterator
from types import CodeType

from kvgate.adapters.flashinfer_bench.files import Definition
from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.search import steps

# The longest sequence has this many keys, unless its K would then have more elements than this.
_MOST_KEYS, _MOST_ELEMENTS = 40_000, 20_000_000
_LONGEST_CONTEXT = 2**24  # A larger number cannot be a count of keys.


def require_agreement(definition: Definition, reference: Backend) -> None:
    """Raises `CannotRun` unless the reference passes every case. They run on the CPU."""
    tested = BackendUnderTest(reference, reference.capabilities)
    cases = _cases(reference)
    _refuse_longer_windows(definition, max(case.max_seq_len for case in cases.values()))
    for what, case in cases.items():
        verdict = evaluate(tested, case)
        if verdict.status != "passed":
            reason = _summary(verdict.failures[0]) if verdict.failures else verdict.reason
            raise CannotRun(
                f"the reference of the definition {definition.name} does not agree with kvgate's "
                f"oracle {what}, so no solution can be judged: {reason}. "
                "To shrink and diagnose that, give the definition's file as the target"
            )


def _cases(reference: Backend) -> dict[str, Case]:
    """Return the cases, the plainest first. Each key says what is special about its case."""
    c = reference.capabilities
    layer = steps.simplest_layers(c)[0].but(hazards=["shuffled_pages"])
    longest = min(_MOST_KEYS, _MOST_ELEMENTS // (layer.kv_heads * layer.head_size))

    def step(property: str, inputs: str, *seqs: tuple[int, int]) -> Case:
        return layer.but(property=property, inputs=inputs, seqs=steps.adapted(seqs, layer, c))

    short = (1, 1), (5, 5), (3, 14)
    plain = step("accuracy", "peaked", *short)
    return {
        "on short sequences": plain,
        "with another sm_scale": plain.but(scale=2.5 * plain.softmax_scale),
        "on large scores, which a softcap would change": step("extremes", "high_scores", *short),
        "on the largest scores": step("extremes", "highest_scores", *short),
        "on the lowest scores": step("extremes", "lowest_scores", *short),
        "on large values": step("extremes", "large_values", *short),
        "on a sequence without keys": step("accuracy", "peaked", (1, 0), (2, 9)),
        "on which of several hundred keys a query reads": step(
            "visibility", "census", (1, 700), (130, 2 * layer.page_size + 300)
        ),
        f"on {longest:,} keys, which a window would change": step(
            "accuracy", "peaked", (2, longest)
        ),
    }


def _refuse_longer_windows(definition: Definition, longest: int) -> None:
    """Refuse a reference that holds a number which could be a window too long for the cases."""
    for number in _integers_in(compile(definition.reference, "main.py", "exec")):
        if 0.9 * longest < abs(number) <= _LONGEST_CONTEXT:
            raise CannotRun(
                f"the reference of the definition {definition.name} holds the number {number:,}. "
                f"That may be a window, which kvgate's {longest:,} keys are too few to show"
            )


def _integers_in(code: CodeType) -> Iterator[int]:
    """Yield the integer constants of some code. Python has already worked out `64 * 1024`."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _integers_in(constant)
        elif isinstance(constant, int):
            yield constant


def _summary(failure: Failure) -> str:
    where = f" ({failure.location})" if failure.location else ""
    return f"{failure.code}: {failure.message.splitlines()[0]}{where}"
