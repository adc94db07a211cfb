"""A case in words. The reports read a case's own fields only through these functions.

The command line imports this module, so it must not load torch.
"""

from kvgate.core.plural import count
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.excerpt import Ranges


def layer(case: Case) -> str:
    """Describe the settings that a model fixes, as in "decoder, float16, page 16, heads 2/2/64"."""
    parts = [case.attn_type, case.dtype]
    if case.layout:
        parts.append(case.layout)
    if case.paged:
        parts.append(f"page {case.page_size}")
    parts.append(f"heads {case.heads}/{case.kv_heads}/{case.head_size}")
    parts += [feature.words(case) for feature in case.used_features]
    if case.property == "rope_write":
        parts.append(f"{case.rope_style} on {case.rotary_size or 'all'}")
    if case.property == "merge_ranks":
        parts.append(f"{case.merged_ranks} ranks{' in base 2' if case.base_2 else ''}")
    if case.property == "indexer_topk":
        parts.append(f"top {case.index_topk}")
    if case.property == "compress":
        parts.append(
            f"ratio {case.compress_ratio}{' with overlap' if case.compress_overlap else ''}"
        )
    if case.scale:
        parts.append(f"scale {case.scale:g}")
    return ", ".join(parts)


def step(case: Case) -> str:
    """Describe the batch, as in "1 query on 13 keys; needles inputs"."""
    shown = [f"{count(q, 'query')} on {count(n, 'key')}" for q, n in case.seqs[:4]]
    if len(case.seqs) > 4:
        shown.append(f"... ({count(len(case.seqs), 'sequence')})")
    parts = [", ".join(case.script) or " + ".join(shown), f"{case.inputs} inputs"]
    if case.copies > 1:
        parts[0] += f", {case.copies:,} times over"
    if case.padding:
        parts.append(count(case.padding, "padding row"))
    return "; ".join([*parts, *case.hazards])


def size(case: Case) -> str:
    """Say how large a case is, as in "2 sequences / 77 keys"."""
    if case.script:
        return count(len(case.script), "line")
    return f"{count(len(case.seqs), 'sequence')} / {count(case.keys, 'key')}"


def place_in_capture(case: Case) -> str | None:
    """Say which tokens and heads of a capture the case keeps. Return None for any other case."""
    if not case.excerpt:
        return None
    parts = [
        f"sequence {kept.seq}: queries {_listed(kept.queries)}; keys {_listed(kept.keys)}"
        for kept in case.excerpt.sequences[:4]
    ]
    kv_heads, group = list(case.excerpt.kv_heads), list(case.excerpt.group)
    parts.append(f"KV heads {kv_heads}, and of each one's query heads {group}")
    return f"in the capture these are {'; '.join(parts)}"


def _listed(ranges: Ranges) -> str:
    shown = [f"{a}" if b == a + 1 else f"{a}-{b - 1}" for a, b in ranges[:6] if b > a]
    return ", ".join([*shown, "..."] if len(ranges) > 6 else shown) or "none"
