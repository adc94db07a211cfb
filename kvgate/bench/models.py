"""Build workloads from the layers in the table of models, at the size that one GPU holds."""

import re
from collections.abc import Iterator

from kvgate.models import table
from kvgate.properties.ops.attention.case import Case

Seqs = list[tuple[int, int]]  # (queries, keys)


def lengths(count: int, shortest: int, longest: int) -> list[int]:
    """Return evenly spaced lengths in a fixed, shuffled order. 37 must not divide `count`."""
    return [shortest + (longest - shortest) * (37 * i % count) // (count - 1) for i in range(count)]


def _steps(layer: Case, context: int) -> Iterator[tuple[str, Seqs]]:
    def decodes(count: int) -> Seqs:
        longest = min(7000, context)
        return [(1, keys) for keys in lengths(count, longest // 7, longest)]

    prompts = lengths(20, 37, min(588, context))
    if layer.attn_type == "encoder_decoder":
        yield "decode", [(1, context)] * 64
    elif layer.attn_type == "encoder":  # this is Whisper, whose inputs all have one length
        yield "prefill", [(context, context)] * 4
    elif layer.latent:
        yield "decode", decodes(64)
    else:
        longest = min(4096, context)
        yield "prefill", [(longest, longest)] * (4096 // longest)
        yield "prompts", [(n, n) for n in prompts]
        if layer.attn_type == "decoder":
            keys = min(8192, context)
            # MLA's expanded layer runs only prefills. Its decodes go to the latent layer.
            expanded = layer.gqa_ratio == 1 and layer.value_size is not None
            yield "chunked", [*([] if expanded else decodes(32)), (keys // 4, keys)]
            if not expanded:
                yield "decode", decodes(64)


def _fa3_can_run(layer: Case) -> bool:
    wide = layer.head_size > 256 and not layer.latent
    return not (wide or layer.alibi or layer.prefix_ranges or layer.topk)


def _label(each: table.ModelLayer) -> str:
    layer = each.layer
    kinds = {
        "window": layer.window,
        "chunks": layer.chunk,
        "latent": layer.latent,
        "encoder": layer.attn_type == "encoder",
        "cross": layer.attn_type == "encoder_decoder",
    }
    words = [each.model.lower(), *(name for name, has in kinds.items() if has)]
    return re.sub(r"\s", "-", " ".join(words))


def workloads() -> dict[str, Case]:
    """Return the steps of each distinct layer. Models alternate between the two halves."""
    distinct: dict[Case, table.ModelLayer] = {}
    for each in table.layers():
        if _fa3_can_run(each.layer):
            distinct.setdefault(each.layer.but(scale=None, shares_cache=False), each)
    models = list(dict.fromkeys(each.model for each in distinct.values()))
    found = {}
    for each in distinct.values():
        half = "held-out" if models.index(each.model) % 2 else "tuned"
        for step, seqs in _steps(each.layer, each.context):
            found[f"{half}/{_label(each)}-{step}"] = each.layer.but(seqs=tuple(seqs))
    return found
