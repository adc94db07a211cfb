"""The ways in which a case can be more than the simplest one, and how to take each away.

Shrinking removes traits. Those that are left are what the failure needs, and they tell one
failure from another.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvgate.core.vocabulary import AGAINST_THE_ORACLE, EXTREME_INPUTS, INPUTS, WITHOUT_ATTENTION

from .case import Case
from .features.base import Simplest

# The property under which each kind of input is judged on its own.
PLAIN_PROPERTY = {
    **dict.fromkeys(("census", "keyed_census"), "visibility"),
    "needles": "needles",
    **dict.fromkeys(("randn", "peaked", "mean_v"), "accuracy"),
    **dict.fromkeys(EXTREME_INPUTS, "extremes"),
}
PLAIN = {*AGAINST_THE_ORACLE, "write"}
_LARGE = 2**21  # scores; a larger step stays in serving_sizes, which allows any number of them


class Trait(NamedTuple):
    name: str
    change: str  # completes "it passes ..."
    without: Case


def traits(case: Case, simplest: Simplest) -> list[Trait]:
    """Those that `case` has, in the order in which to try removing them."""
    return [trait for trait in _removals(case, simplest) if trait.without != case]


def with_inputs(case: Case, inputs: str) -> Case:
    case = case.but(excerpt=None)
    large = case.property == "serving_sizes" and case.scores > _LARGE
    if case.property in AGAINST_THE_ORACLE and not large:
        nan = any(name.startswith("nan_") for name in case.hazards)
        return case.but(inputs=inputs, property="poison" if nan else PLAIN_PROPERTY[inputs])
    return case.but(inputs=inputs)


def _removals(case: Case, simplest: Simplest) -> Iterator[Trait]:
    def change(name: str, words: str, **fields: object) -> Trait:
        return Trait(name, words, case.but(**fields))

    if case.script:
        yield Trait(
            case.property,
            "in a single step on a fresh cache",
            case.steps()[-1].but(history=case.history),
        )
    elif case.property in WITHOUT_ATTENTION:
        yield change("base_2", "with natural LSEs", base_2=False)
        yield change("merged_ranks", "with two ranks", merged_ranks=2)
        yield change("compress_overlap", "without overlap", compress_overlap=False)
        yield change("compress_ratio", "with compress_ratio=4", compress_ratio=4)
        yield change("rope_style", "in the neox style", rope_style="neox")
        yield change("rotary_size", "when every channel rotates", rotary_size=None)
    elif case.property not in PLAIN:
        yield change(case.property, "in a single step", property=PLAIN_PROPERTY[case.inputs])
    yield change("copies", "without copies of its sequences", copies=1)
    for hazard in case.hazards:
        yield change(
            hazard, f"without {hazard}", hazards=tuple(h for h in case.hazards if h != hazard)
        )
    yield change("layout", "in the first layout", layout=None)
    for feature in case.used_features:
        for name, words, fields in feature.simplifications(case, simplest):
            yield Trait(name, words, case.but(**fields).without_orphans())
    if "decoder" in simplest.attn_type and case.attn_type != "decoder":
        seqs = tuple((min(q, n) if n else q, n) for q, n in case.seqs)
        decoder = {"attn_type": "decoder", "cached": False, "seqs": seqs}
        yield change("cross-attention" if case.paged else "encoder", "as a decoder", **decoder)
        yield change("non-causal", "when causal", **decoder, causal=True)
    yield change("cached", "on the first cross-attention step", cached=False)
    yield change("scale", "with the default scale", scale=None)
    yield change("padding", "without padding rows", padding=0)
    yield change("empty rows", "without empty rows", seqs=tuple((q, n) for q, n in case.seqs if n))
    yield change(
        "idle sequences",
        "when every sequence has a query",
        seqs=tuple(s for s in case.seqs if s[0]),
    )
    longest = max(case.seqs, key=lambda seq: (seq[0] > 0, seq[1]))
    yield change("sequences", "with one sequence", seqs=(longest,))
    if case.paged:
        yield change("queries", "with one query", seqs=tuple((min(q, 1), n) for q, n in case.seqs))
    if case.attn_type == "decoder":
        yield change(
            "context", "with no cached context", seqs=tuple((q, min(q, n)) for q, n in case.seqs)
        )
    yield change("kv_heads", "with one KV head", kv_heads=1)
    for field in ("gqa_ratio", "head_size", "page_size", "dtype"):
        if field != "head_size" or not (case.value_size or case.latent):
            value = getattr(simplest, field)[0]
            yield change(field, f"with {field}={value}", **{field: value})
    if case.inputs != INPUTS[0]:
        yield Trait("inputs", "on plainer inputs", with_inputs(case, INPUTS[0]))
