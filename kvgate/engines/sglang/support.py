"""Ask SGLang what a backend accepts, and name the steps that its scheduler never makes."""

import inspect
from typing import Any

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from kvgate.core.errors import CannotRun, located
from kvgate.core.precision import Precision
from kvgate.engines.sglang import flags
from kvgate.engines.sglang.pools import PoolSizes
from kvgate.engines.sglang.runner import Runner
from kvgate.engines.sglang.selection import Selection
from kvgate.engines.sglang.startup import SGLANG
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case

_SMALL = PoolSizes(pages=4, requests=2, columns=4)

# DeepSeek's lists have 2,048 keys. Qwen's also have room for the three keys of an open group.
_DSA_LISTS, _QSA_LISTS = (128, 2048), (19, 131, 2051)
_QSA_HEAD_SIZES = (64, 128, 256)
_PAGE_SIZES = (1, 16, 32, 64, 128)
_DECODER = Case(dtype="bfloat16", gqa_ratio=2, head_size=64, page_size=1)
_MLA = _DECODER.but(latent=True, head_size=576, value_size=512, gqa_ratio=16, page_size=64)
_KINDS = {
    "a plain decoder layer": _DECODER,
    "an MLA layer": _MLA,
    "a sparse layer": _DECODER.but(topk=_QSA_LISTS[0], page_size=64),
    "a sparse MLA layer": _MLA.but(topk=_DSA_LISTS[0]),
}

# `RadixAttention` takes these for every backend, and no backend is asked whether it has them.
_FEATURES = {"window", "softcap", "non_causal", "chunked_local", "uneven_heads", "kv_sharing"}
# Over an fp8 cache, SGLang's kernels multiply in fp8.
_KERNEL_PRECISION = Precision(operands="tfloat32", fp8_cache_operands="cache")


def plain_layer(selection: Selection) -> Case:
    """Return the first kind of layer that the backend serves. Raise CannotRun if there is none."""
    reasons: dict[str, str] = {}
    for kind, layer in _KINDS.items():
        try:
            backend = selection.make(Runner(selection.name, layer, _SMALL))
        except Exception as error:
            reasons.setdefault(located(error), kind)
            continue
        if _reads_lists(backend) == (layer.topk is not None):
            return layer
    where = "without a GPU" if SGLANG.posed else "here"
    listed = "; ".join(f"for {kind}, {reason}" for reason, kind in reasons.items())
    raise CannotRun(f"{selection.label} cannot be made {where}: {listed}")


def _reads_lists(backend: Any) -> bool:
    parameters = inspect.signature(backend.forward_decode).parameters
    return "topk_indices" in parameters


def capabilities_of(selection: Selection, plain: Case) -> Capabilities:
    """Return what SGLang accepts for the backend, whose simplest layer is `plain`."""
    if plain.features:
        return _capabilities_of_a_models_layer(selection, plain)
    backend = selection.make(Runner(selection.name, plain, _SMALL))
    attn_types, features = {"decoder", "encoder_only"}, set(_FEATURES)
    assumes = {"dense_strides"}  # SGLang lays out its own pool and activations
    if _accepts(selection, plain.but(attn_type="encoder_decoder", causal=False)):
        attn_types.add("encoder_decoder")
    else:
        assumes.add("no_empty_rows")  # only cross-attention can have a row without keys
    if _takes(backend.forward_extend, "sinks") or _takes(backend.forward_decode, "sinks"):
        features.add("sinks")
    return Capabilities(
        attn_types=attn_types,
        dtypes={"float16", "bfloat16", "float32"},
        kv_dtypes={"auto", "float8_e4m3fn", "float8_e5m2"},
        features=features,
        precision=Precision() if selection.name == "torch_native" else _KERNEL_PRECISION,
        assumes=assumes,
        forward_writes_cache=True,
        reads_new_kv=True,
        reserves_page_zero=True,
        variants=flags.variants(selection.name),
    )


def _capabilities_of_a_models_layer(selection: Selection, plain: Case) -> Capabilities:
    """MLA and sparse layers belong to a few models, which have bf16 weights and no other masks."""
    assumes = {"dense_strides", "no_empty_rows"}
    sizes: dict[str, Any] = {}
    if plain.topk:
        assumes |= {"full_lists", "distinct_indices"}  # as SGLang's indexers make the lists
        sizes["topk_sizes"] = _DSA_LISTS if plain.latent else _QSA_LISTS
    if not plain.latent:
        sizes["head_sizes"] = _QSA_HEAD_SIZES
    return Capabilities(
        dtypes={"bfloat16"},
        page_sizes=[size for size in _PAGE_SIZES if _accepts(selection, plain.but(page_size=size))],
        requires=plain.features,
        assumes=assumes,
        forward_writes_cache=True,
        reserves_page_zero=True,
        **sizes,
    )


def _accepts(selection: Selection, config: Case) -> bool:
    """Return whether the backend can be made. The registry's refusals apply to a subclass too."""
    try:
        runner = Runner(selection.name, config, _SMALL)
        if selection.name is not None:
            ATTENTION_BACKENDS[selection.name](runner)
        selection.make(runner)
    except (AssertionError, ValueError, NotImplementedError):
        return False
    return True


def _takes(method: Any, keyword: str) -> bool:
    """Return whether a method, or one that it may pass `**kwargs` on to, takes a keyword."""
    for owner in type(method.__self__).__mro__:
        if (function := vars(owner).get(method.__name__)) is None:
            continue
        parameters = inspect.signature(function).parameters
        if keyword in parameters:
            return True
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
    return True  # every override accepts any keyword


def _has_nan_behind_the_window(case: Case) -> bool:
    """Return whether a column of the table behind a window may name a page that holds NaN."""
    expires = any(case.expired_pages(seq) for seq in range(len(case.seqs)))
    evicts = any(line.startswith("evict") for line in case.script)
    nan_in_cache = {"nan_expired", "nan_foreign", "nan_spare", "nan_tail"} & {*case.hazards}
    return (expires or evicts) and bool(nan_in_cache)


def never_scheduled(case: Case) -> str | None:
    """Return why SGLang's scheduler cannot make this step, or None if it can."""
    if case.attn_type == "decoder" and any(queries and not keys for queries, keys in case.seqs):
        return "SGLang gives every query a key of its own"
    writes_encoder_tokens = case.attn_type == "encoder_decoder" and not case.cached
    if writes_encoder_tokens and any(keys and not queries for queries, keys in case.seqs):
        return "SGLang writes a request's encoder tokens in the step of its first queries"
    if case.variant == flags.ONE_POOL and _has_nan_behind_the_window(case):
        return f"with {flags.ONE_POOL}, a request keeps the pages behind its window"
    return None
