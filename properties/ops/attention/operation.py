"""Attention as an operation, with its properties. A fused step and a plan are forms of it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from kvgate.core.precision import Precision
from kvgate.core.verdict import Failure
from kvgate.core.vocabulary import CENSUS_INPUTS, DENSE_INPUTS, EXTREME_INPUTS, UNCACHED
from kvgate.properties.checks.call import ResultForm
from kvgate.properties.property import Property
from kvgate.properties.spec.backend import defines

from .batch import Batch
from .capabilities import Capabilities
from .case import Case
from .checks import life_cycle, new_values, relations, reuse, shared_plan
from .checks.attention import agrees_with_oracle
from .checks.given_call import recorded_fault
from .checks.step import results_like, written_batch
from .features import METHOD_FEATURES
from .hazards import HAZARDS
from .inputs import captured
from .inputs.build import build
from .judge.judge import judge
from .paged import CacheOperation, is_paged, why_no_cache
from .strategies.edges import EDGES

_PLAN_BYTES = 2**20  # A library in C is given this much room for its plan.
_MIXED_INPUTS = ("keyed_census", "randn")
# These features describe the cache, so a backend without `forward` can be judged on them too.
_CACHE_FEATURES = {
    *("per_head_scales", "per_token_head_scales", "uneven_heads", "mla", "packed_rows"),
    *("kv_sharing", "context_parallel", "wide_strides"),
}


def _skip_unless(holds: Callable[[Capabilities], bool], reason: str) -> Callable[[Any], str | None]:
    return lambda capabilities: None if holds(capabilities) else reason


def _why_no_large_cache(c: Capabilities) -> str | None:
    far = (name for name, hazard in HAZARDS.items() if hazard.kind == "addresses")
    return "the target assumes small_pool" if all(map(c.waives, far)) else why_no_cache(c)


def _one_step(name: str, cases: int, inputs: Iterable[str], **recipe: Any) -> Property:
    recipe.setdefault("starts", 0)
    return Property(name, cases, tuple(inputs), check=agrees_with_oracle, **recipe)


def _several_steps(name: str, cases: int, check: Any, **recipe: Any) -> Property:
    recipe.setdefault("inputs", _MIXED_INPUTS)
    return Property(name, cases, check=check, in_packs=False, starts=0, **recipe)


class _FormOfAttention(CacheOperation[Case, Batch]):
    attends = True

    def results(self, batch: Batch, capabilities: Any) -> dict[str, ResultForm]:
        return results_like(batch.output, batch.num_actual_tokens, capabilities)

    def batch_from(self, fields: Mapping[str, Any]) -> Batch:
        raise ValueError(f"the result of {self.name} is judged as attention: leave `operation` out")


class Attention(_FormOfAttention):
    name, method, is_a_feature = "attention", "forward", False
    properties = (
        _one_step("visibility", 260, CENSUS_INPUTS, is_main=True, steered=True),
        _one_step("needles", 70, ["needles"], steered=True),
        _one_step("accuracy", 130, DENSE_INPUTS, steered=True),
        _one_step("extremes", 90, EXTREME_INPUTS),
        _one_step("poison", 120, ["census", "randn"], hazards="nan", steered=True),
        _one_step(
            "addressing",
            10,
            ["census"],
            hazards="addresses",
            why_not=_why_no_large_cache,
            suits=is_paged,
            needs_long_case=False,
            in_packs=False,
            only_by_name=True,
        ),
        _one_step("immutability", 40, ["randn"], hazards="strides", in_packs=False),
        _one_step(
            "encoder",
            30,
            _MIXED_INPUTS,
            why_not=_skip_unless(
                lambda c: any(x in c.attn_types for x in UNCACHED), "no encoder type is declared"
            ),
            suits=lambda layer: not layer.paged,
        ),
        _one_step(
            "serving_sizes",
            24,
            ["keyed_census", "needles", "randn"],
            in_packs=False,
            large=True,
            starts=10,
            swept=True,
        ),
        _several_steps("reuse", 20, reuse.obeys_new_lengths, inputs=("census",), min_seqs=2),
        _several_steps("new_values", 18, new_values.reads_new_values, inputs=("needles", "randn")),
        _several_steps("repeat", 10, relations.repeats, inputs=("randn",), large=True),
        _several_steps(
            "placement",
            10,
            relations.ignores_placement,
            why_not=why_no_cache,
            suits=is_paged,
            large=True,
        ),
        _several_steps(
            "page_size",
            12,
            relations.ignores_page_size,
            why_not=_skip_unless(
                lambda c: not why_no_cache(c) and len(c.values("page_size")) != 1,
                "fewer than two page sizes are declared",
            ),
            suits=is_paged,
            large=True,
        ),
        _several_steps("neighbours", 12, relations.ignores_neighbours, min_seqs=2, large=True),
        _several_steps(
            "chunking",
            14,
            relations.ignores_chunking,
            why_not=_skip_unless(
                lambda c: "decoder" in c.attn_types and c.max_query_len != 1,
                "the target has no causal prefill",
            ),
            suits=relations.can_be_chunked,
            min_queries=2,
            large=True,
        ),
        _several_steps(
            "split_merge",
            10,
            relations.merges,
            why_not=_skip_unless(
                lambda c: not why_no_cache(c) and "lse" in c.features,
                "lse over a cache is not declared",
            ),
            suits=relations.can_be_split,
            vary=relations.as_decodes,
            fit=relations.as_decodes,
        ),
        _several_steps(
            "life_cycle",
            8,
            life_cycle.serves,
            why_not=why_no_cache,
            suits=life_cycle.can_be_served,
            large=True,
            needs_long_case=False,
        ),
    )

    def edges(self, capabilities: Any) -> Iterable[dict[str, Any]]:
        return (template for family in EDGES for template in family(capabilities))

    def mismatch(self, backend: Any) -> str | None:
        features = set(backend.capabilities.features)
        if defines(backend, "forward"):
            return None
        judged = _CACHE_FEATURES | {*METHOD_FEATURES} - {"fused_step", "plan"}
        if features & {"merge_states", "merge_ranks"}:
            judged.add("lse")
        if features & {"indexer_logits", "indexer_topk", "compress"}:
            judged.add("csr_table")
        if unjudged := sorted(features - judged):
            return f"the target declares {', '.join(unjudged)}, but does not define forward"
        return None

    def passes_a_wrong_result(self) -> bool:
        for inputs in ("randn", "census"):
            problem = build(Case(inputs=inputs, dtype="float32", head_size=8, seqs=[(2, 5)]))
            right = problem.sequences[0].attend().output.float()
            for wrong in (right + 0.5, right * torch.nan):
                if not judge(problem, wrong, Precision()).failures:
                    return True
        return super().passes_a_wrong_result()

    def load_capture(self, path: Path) -> Case:
        return captured.load(path).case

    def recorded_fault(self, path: Path) -> Failure | None:
        return recorded_fault(path)

    def cannot_show(self, fault: Failure, features: Collection[str], skipped: Any) -> str | None:
        if fault.code == "wrong-lse" and "lse" not in features:
            return "recorded a wrong LSE, and the target declares no lse"
        if fault.code == "wrong-write" and "write" in skipped:
            return f"recorded a wrong write, and {skipped['write']}"
        return None

    def save_excerpt(self, case: Case, path: Path) -> None:
        captured.save_placed(path, written_batch(case), None)


class FusedStep(_FormOfAttention):
    name = "fused_step"
    properties = (_several_steps(name, 10, relations.fuses, why_not=why_no_cache, suits=is_paged),)


class Plan(_FormOfAttention):
    name = "plan"
    properties = (_several_steps(name, 12, shared_plan.serves_every_layer, min_seqs=2, large=True),)

    def results(self, batch: Batch, capabilities: Any) -> dict[str, ResultForm]:
        return {"plan": ResultForm((_PLAN_BYTES,), (torch.uint8,))}
