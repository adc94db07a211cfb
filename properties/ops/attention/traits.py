"""The ways to make a case of attention simpler, beyond those that every operation has."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvgate.core.ladder import smaller_values, with_a_part_cut
from kvgate.core.vocabulary import CENSUS_INPUTS, DENSE_INPUTS, EXTREME_INPUTS, INPUTS
from kvgate.properties.spec import shrinking
from kvgate.properties.spec.shrinking import Move, Simplest, Trait

if TYPE_CHECKING:
    from .case import Case

# The property under which each kind of input is judged in a single step.
_PLAIN_PROPERTY = {
    **dict.fromkeys(CENSUS_INPUTS, "visibility"),
    "needles": "needles",
    **dict.fromkeys(DENSE_INPUTS, "accuracy"),
    **dict.fromkeys(EXTREME_INPUTS, "extremes"),
}
_ORDINARY_INPUTS = (*CENSUS_INPUTS, "needles", *DENSE_INPUTS)
_MANY_SCORES = 2**21  # A step with more stays in serving_sizes, which allows any number of them.
_MOST_CALLS = 8  # This many of a sweep's calls are tried alone, if no half of it fails.
# A run gives these fields each of their values in turn.
TURNS = ("saturating_output", "first_is_causal", "first_sink_level", "stale_input")


def property_for(case: Case, inputs: str) -> str:
    """Return the property that the case belongs to, once it is given these inputs."""
    is_large = case.property == "serving_sizes" and case.scores > _MANY_SCORES
    if is_large or not case.against_the_oracle:
        return case.property
    return "poison" if case.has_hazard_of_kind("nan") else _PLAIN_PROPERTY[inputs]


def removals(case: Case, simplest: Simplest) -> Iterator[Trait]:
    def change(name: str, words: str, **fields: object) -> Trait:
        return Trait(name, words, case.but(**fields))

    if case.script:
        last_step = case.steps()[-1].but(history=case.history)
        yield Trait(case.property, "in a single step on a fresh cache", last_step)
    elif "visibility" in case.PROPERTIES and not case.against_the_oracle:
        # This property of attention compares several runs, and one run may be enough.
        yield change(case.property, "in a single step", property=_PLAIN_PROPERTY[case.inputs])
    yield change("copies", "without copies of its sequences", copies=1)
    yield change("sweep", "with only the longest sequence of its sweep", sweep=None)
    if case.sweep:
        alone = replace(case.sweep, batch=1, batches=1)
        yield change("sequences", "with one sequence", sweep=alone)
    yield from shrinking.without_each_hazard(case)
    yield change("layout", "in the first layout", layout=None)
    for feature in case.used_features:
        yield from feature.simplifications(case, simplest)
    if "decoder" in simplest["attn_type"] and case.attn_type != "decoder":
        seqs = tuple((min(q, n) if n else q, n) for q, n in case.seqs)
        decoder = {"attn_type": "decoder", "cached": False, "seqs": seqs}
        yield change("cross-attention" if case.paged else "encoder", "as a decoder", **decoder)
        yield change("non-causal", "when causal", **decoder, causal=True)
    yield change("cached", "on the first cross-attention step", cached=False)
    yield change("scale", "with the default scale", scale=None)
    yield from shrinking.with_plainer_lengths(case)
    yield change("kv_heads", "with one KV head", kv_heads=1)
    head_size = () if case.value_size or case.latent else ("head_size",)
    sizes = ("gqa_ratio", *head_size, "page_size", "dtype")
    yield from shrinking.with_simplest_values(case, simplest, sizes)
    if case.inputs != INPUTS[0]:
        yield Trait("inputs", "on plainer inputs", case.with_inputs(INPUTS[0]))
    yield from shrinking.with_defaults(case, TURNS, incidental=True)
    yield from shrinking.with_first_turn(case)


def contrasts(case: Case, simplest: Simplest) -> Iterator[Trait]:
    yield from shrinking.contrasts(case, simplest)
    if case.window and not case.script:
        within = shrinking.cut_to(case, case.window)
        yield Trait("past the window", "when the window holds every key", within, incidental=True)


def _shorter_script(case: Case, simplest: Simplest) -> Iterator[Case]:
    """Yield each step alone, in case it fails on a fresh cache, and then shorter scripts."""
    yield from (step.but(history=case.history) for step in case.steps())
    lines = case.script
    yield from (case.but(script=fewer) for fewer in with_a_part_cut(lines))
    for index, line in enumerate(lines):
        simpler = [line.replace(part, "", 1) for part in re.findall(r" \d:\d+", line)]
        for number in re.finditer(r"(?<=:)\d+|(?<=\d )\d+$", line):
            head, tail = line[: number.start()], line[number.end() :]
            simpler += [f"{head}{n}{tail}" for n in smaller_values(int(number[0]), 0)]
        yield from (case.but(script=(*lines[:index], x, *lines[index + 1 :])) for x in simpler)


def _smaller_sweep(case: Case, simplest: Simplest) -> Iterator[Case]:
    """Yield halves of a sweep, and then each of its few calls as an ordinary case."""
    if not case.sweep:
        return
    (longest,) = case.seqs
    yield from (case.but(sweep=x, seqs=[seq]) for x, seq in case.sweep.smaller(longest))
    for seqs in islice(case.sweep.calls(longest), _MOST_CALLS):
        yield case.but(sweep=None, seqs=seqs)


def _smaller_excerpt(case: Case, simplest: Simplest) -> Iterator[Case]:
    if case.excerpt:
        for excerpt in case.excerpt.smaller(case.attn_type != "encoder_decoder"):
            yield case.but(excerpt=excerpt, **excerpt.shapes())


def _shorter(case: Case, simplest: Simplest) -> Iterator[Case]:
    if len(case.seqs) <= shrinking.FEW_SEQUENCES:
        for feature in case.used_features:
            yield from feature.smaller(case)
    yield from shrinking.shorter_sequences(case, simplest)


def _plainer_values(case: Case, simplest: Simplest) -> Iterator[Case]:
    if not case.excerpt:
        yield from map(case.with_inputs, _ORDINARY_INPUTS[: case.INPUTS.index(case.inputs)])
        if (renamed := case.with_inputs(case.inputs)) != case:
            yield renamed
    fields = ("attn_type", "kv_dtype", "dtype", "gqa_ratio", "head_size")
    yield from shrinking.smaller_settings(case, simplest, fields)
    yield from (case.but(kv_heads=heads) for heads in smaller_values(case.kv_heads))
    yield from (case.but(copies=count) for count in smaller_values(case.copies, 2))
    pages, old = simplest["page_size"], case.page_size
    if old != pages[0]:
        for page in (size for size in (pages[0], *sorted(pages)) if size < old):
            # Each sequence keeps its number of full pages, and as much of its last page as fits.
            lengths = ((q, n, n // old * page + min(n % old, page - 1)) for q, n in case.seqs)
            seqs = [(q, max(min(q, n), scaled)) for q, n, scaled in lengths]
            yield case.but(page_size=page, seqs=seqs)


MOVES: tuple[Move, ...] = (
    _shorter_script,
    _smaller_sweep,
    _smaller_excerpt,
    shrinking.fewer_sequences,
    shrinking.fewer_traits,
    _shorter,
    _plainer_values,
)
