"""What a run must have judged before it may pass.

A requirement is a property and a kind of case. The kernels that matter have a loop over pages and
a loop over tiles, and a case that goes round neither says little about them.
"""

from typing import NamedTuple

from kvgate.core.vocabulary import AGAINST_THE_ORACLE, WRITES
from kvgate.properties.ops.attention.case import Case

TILE_OF_KEYS, TILE_OF_QUERIES = 256, 128  # the largest that kernels commonly use

ANY = "any case"
LONG = "several pages and tiles of keys"
PREFILL = "several queries in a sequence"
LONG_PREFILL = "several tiles of queries"
BATCH = "several sequences"

_VALUED = ("attn_type", "dtype", "kv_dtype", "page_size", "head_size", "gqa_ratio")


class Requirement(NamedTuple):
    property: str
    kind: str  # one of those above, or a setting such as "page_size 544", on a long case


def settings_of(case: Case) -> dict[str, list[str]]:
    """The declarable values that a case exercises, by field."""
    settings = {name: [str(getattr(case, name))] for name in _VALUED}
    if not case.paged:
        settings["page_size"] = settings["kv_dtype"] = []
    if case.layout:
        settings["layout"] = [case.layout]
    if case.variant:
        settings["variant"] = [case.variant]
    if case.value_size or case.latent:
        settings["head_sizes"] = [f"{case.head_size}/{case.value_channels}"]
    if case.row_format:
        settings["row_format"] = [case.row_format.name]
    if case.topk or case.property == "indexer_topk":
        settings["topk"] = [str(case.topk or case.index_topk)]
    if case.topk_block > 1:
        settings["topk_block"] = [str(case.topk_block)]
    return settings | {"features": sorted(case.features)}


def sizes_of(case: Case) -> dict[str, int]:
    """The sizes on which kernels dispatch, in words."""
    if case.property in WRITES:
        return {"tokens in a write": case.tokens}
    if case.property not in AGAINST_THE_ORACLE:
        return {}
    prefills = [keys for queries, keys in case.seqs if queries > TILE_OF_QUERIES]
    return {
        "keys in a sequence": case.max_seq_len,
        "queries in a sequence": case.max_query_len,
        f"keys under more than {TILE_OF_QUERIES} queries": max(prefills, default=0),
        "sequences in a batch": case.copies * len(case.seqs),
        "tokens in a batch": case.copies * case.tokens,
        "KV heads": case.kv_heads,
    }


def long_length(layer: Case) -> int:
    """The fewest keys that fill more than two pages and more than the largest tile."""
    return 1 + max(TILE_OF_KEYS, 2 * layer.page_size * layer.cp_ranks if layer.paged else 0)


def met_by(case: Case) -> set[Requirement]:
    kinds = {ANY}
    live = [(queries, keys) for queries, keys in case.seqs if queries and keys]
    if any(keys >= long_length(case) for _, keys in live):
        kinds |= {LONG, f"kv_heads {case.kv_heads}"}
        kinds |= {f"{name} {x}" for name, values in settings_of(case).items() for x in values}
    if any(queries > 1 for queries, _ in live):
        kinds.add(PREFILL)
    if any(queries > TILE_OF_QUERIES for queries, _ in live):
        kinds.add(LONG_PREFILL)
    if len(live) > 1:
        kinds.add(BATCH)
    return {Requirement(case.property, kind) for kind in kinds}


def in_words(missing: dict[Requirement, str]) -> list[str]:
    """One line for each reason why requirements were not met. Each maps to its reason."""
    by_reason: dict[str, dict[str, list[str]]] = {}
    for (property, kind), reason in missing.items():
        by_reason.setdefault(reason, {}).setdefault(property, []).append(kind)
    return [
        f"{reason}, so nothing was judged of "
        + "; ".join(_phrase(property, kinds) for property, kinds in properties.items())
        for reason, properties in by_reason.items()
    ]


def _phrase(property: str, kinds: list[str]) -> str:
    if ANY in kinds:
        return property
    sizes = [kind for kind in kinds if kind in (LONG, PREFILL, LONG_PREFILL, BATCH)]
    settings = [kind.removeprefix("features ") for kind in kinds if kind not in sizes]
    if settings and LONG not in sizes:
        sizes.append(f"{LONG} with {', '.join(settings)}")
    return f"{property} on {', or '.join(sizes)}"
