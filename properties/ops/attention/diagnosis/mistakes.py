"""The mistakes that any attention kernel can make. Each feature lists its own in its module.

A mistake is named only if the oracle reproduces the kernel's output when it makes that mistake.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvgate.core.verdict import Failure
from kvgate.properties.judge.compare import index_of_largest
from kvgate.properties.judge.suspects import Suspect

from ..case import Case
from ..judge.bounds import expect
from ..judge.judge import Observed, judge
from ..mistake import Mistake
from ..problem import Problem, Sequence


def fixed_mistakes(case: Case) -> list[Mistake]:
    """Return the mistakes that a kernel can make on this case, except those with fitted factors."""
    own = [mistake for feature in case.used_features for mistake in feature.mistakes]
    return [_CAUSAL_IGNORED, *own, *_GENERAL]


def suspects(case: Case, failure: Failure, failing: list[Observed]) -> list[Suspect[Observed]]:
    """Return the mistakes to try. Of two that explain the same runs, the likelier comes first."""
    fixed = [Suspect(x.cause, x.says, partial(reproduces, x)) for x in fixed_mistakes(case)]
    fitted = [Suspect(x.cause, x.says, partial(reproduces, x), True) for x in _fitted(failing)]
    in_lse = _LSE_MISTAKES if failure.code == "wrong-lse" else ()
    return [*in_lse, *fixed, *fitted]


def reproduces(mistake: Mistake, observed: Observed) -> bool:
    """Return whether the kernel's output would be right if the oracle made this mistake."""
    problem = observed.problem
    wrong = observed._replace(problem=problem.map(partial(mistake.change, problem)))
    if not _gives_the_worst_row(wrong, observed):
        return False
    # Where the mistake leaves a row with no keys, a kernel may return anything.
    lost = (wrong.expected.top_weight == 0) & (observed.expected.top_weight > 0)
    if lost.any():
        output = observed.output.double().masked_fill(lost, 0).to(observed.output.dtype)
        wrong = wrong._replace(output=output, lse=None)
    return not lost.all() and not judge(*wrong).failures


def _gives_the_worst_row(wrong: Observed, right: Observed) -> bool:
    """Try a mistake on the kernel's worst row alone, which cheaply rules most mistakes out."""
    token, head, _ = index_of_largest(right.excess())
    problem = wrong.problem.with_tokens(torch.tensor([token]))
    one_row = [each.with_one_row(0, head) for each in problem.sequences if len(each.query)]
    output = right.output[token : token + 1, head : head + 1]
    row = Observed(replace(problem, sequences=one_row), output, right.precision)
    return bool(row.excess().max() <= 1 or row.expected.top_weight == 0)


def _top_left(_: Problem, sequence: Sequence) -> Sequence:
    moved = replace(sequence, query_pos=sequence.query_pos - sequence.first_query)
    return moved.with_options(tree=None)


def _causal_off_by(keys: int, says: str) -> Mistake:
    def change(_: Problem, sequence: Sequence) -> Sequence:
        # Moving a query also moves its ALiBi distances, so move it only if its mask changes.
        moved = sequence.seeing_ahead(keys)
        before, after = (x.options.visible(x.query_pos, x.key_pos) for x in (sequence, moved))
        return sequence if torch.equal(before, after) else moved

    return Mistake("causal-off-by-one", says, change)


def _wrong_kv_head(says: str, kv_head: Callable[[int, int], int]) -> Mistake:
    def change(_: Problem, sequence: Sequence) -> Sequence:
        read = [kv_head(head, sequence.key.shape[1]) for head in range(sequence.query.shape[1])]
        return sequence.with_heads(slice(None), read)

    return Mistake("wrong-kv-head", says, change)


def _channels(says: str, used: Callable[[int], int]) -> Mistake:
    return Mistake("channels-dropped", says, lambda _, s: s.with_channels(used(s.query.shape[2])))


def _scale(cause: str, says: str, scale: Callable[[Sequence], float]) -> Mistake:
    return Mistake(cause, says, lambda _, sequence: sequence.with_options(scale=scale(sequence)))


_CAUSAL_IGNORED = Mistake.of_options(
    "causal-ignored", "the causal mask is not applied", causal=False
)
_GENERAL = (
    Mistake(
        "top-left-causal", "the mask is aligned top-left, as if nothing were cached", _top_left
    ),
    _causal_off_by(1, "each query also sees the key after it"),
    _causal_off_by(-1, "each query misses its own key"),
    Mistake.of_options(
        "causal-forced", "a causal mask is applied to non-causal attention", causal=True
    ),
    _wrong_kv_head("head h reads KV head h % kv_heads, not h // ratio", lambda h, count: h % count),
    _channels("q.k stops at a power of two of channels", lambda size: 1 << size.bit_length() - 1),
    _channels("q.k stops at a multiple of 16 channels", lambda size: max(8, size // 16 * 16)),
    _channels("q.k stops at 128 channels", lambda size: 128),
    _wrong_kv_head("every head reads KV head 0", lambda h, count: 0),
    Mistake.of_options("scale-ignored", "the softmax scale is not applied", scale=1.0),
    _scale(
        "scale-ignored", "the scale is always head_size^-0.5", lambda s: s.query.shape[2] ** -0.5
    ),
    _scale("scale-wrong", "exp2 is used without log2(e)", lambda s: s.options.scale * math.log(2)),
)


def _fitted(failing: list[Observed]) -> Iterator[Mistake]:
    """Yield a wrong factor on the output, and one on the scores, fitted to the largest run."""

    def size(observed: Observed) -> int:
        return observed.output.numel() * min(8, max(len(s.key) for s in observed.problem.sequences))

    observed = max(failing, key=size)
    output, truth = observed.values().nan_to_num(0, 0, 0), observed.expected.output
    gain = float((output * truth).sum() / truth.square().sum())
    if gain > 0 and abs(gain - 1) > observed.roundoff.output:  # A smaller gain is only rounding.
        says = f"the output is {gain:.4g} times what it should be"
        yield Mistake("output-factor", says, lambda _, s: replace(s, value=s.value.double() * gain))
    factor = 1.0

    def scaled(sequence: Sequence) -> Sequence:
        return sequence.with_options(scale=sequence.options.scale * factor)

    for _ in range(5):  # Gauss-Newton
        now = expect(observed.problem.map(scaled), observed.precision)
        change = ((output - now.output) * now.slope).sum() / now.slope.square().sum()
        factor *= float(change.nan_to_num(0).clamp(-1, 1).exp())
    says = f"the scores are {factor:.4g} times what they should be"
    yield Mistake("scale-wrong", says, lambda _, sequence: scaled(sequence))


def _lse(cause: str, says: str, undo: Callable[[Problem, Tensor], Tensor]) -> Suspect[Observed]:
    def reproduces(observed: Observed) -> bool:
        assert observed.lse is not None
        corrected = observed._replace(lse=undo(observed.problem, observed.lse.double()))
        return bool(corrected.lse_excess().max() <= 1)

    return Suspect(cause, says, reproduces)


def _with_sink(problem: Problem, lse: Tensor) -> Tensor:
    sinks = problem.sequences[0].options.sinks
    return lse if sinks is None else torch.logaddexp(lse, sinks.double())


_LSE_MISTAKES = (
    _lse("lse-base-2", "the LSE is in base 2, not natural", lambda _, x: x * math.log(2)),
    _lse("lse-without-sink", "the LSE leaves out the sink", _with_sink),
    _lse(
        "lse-layout", "the LSE is laid out [heads, tokens]", lambda _, x: x.reshape(x.shape[::-1]).T
    ),
    _lse(
        "empty-row",
        "a row with no keys has LSE +inf, not -inf",
        lambda _, x: x.where(x != math.inf, -math.inf),
    ),
)
