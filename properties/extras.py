"""How to give a case a feature. What cannot be combined with it gives way."""

from collections.abc import Callable, Collection, Iterable

from kvgate.core import vocabulary
from kvgate.properties.spec.capabilities import Capabilities
from kvgate.properties.spec.case import Case

_CHUNKS = (16, 5, 64, 48, 1, 100, 128)


def _quantized(case: Case, c: Capabilities, n: int, **changes: object) -> Case:
    formats = [name for name in vocabulary.KV_DTYPES[1:] if name in c.kv_dtypes]
    if not case.paged or case.latent or not formats:
        return case
    kv_dtype = case.kv_dtype if case.quantized else formats[n % len(formats)]
    return case.but(kv_dtype=kv_dtype, **changes)


def _fp8_query(case: Case, c: Capabilities, n: int) -> Case:
    narrow = [name for name in ("bfloat16", "float16") if name in c.dtypes]
    if not case.paged or not narrow:
        return case
    dtype = case.dtype if case.dtype in narrow else narrow[0]
    return case.but(fp8_query=True, kv_dtype="float8_e4m3fn", dtype=dtype)


def _sized(case: Case, pairs: Iterable[tuple[int, int]], n: int, latent: bool) -> Case:
    pairs = list(pairs)
    head_size, value_size = pairs[n % len(pairs)]
    return case.but(head_size=head_size, value_size=value_size, latent=latent)


def _latent(case: Case, c: Capabilities, n: int) -> Case:
    if case.attn_type != "decoder":
        return case
    layout = case.layout if case.layout == "hnd" else None
    case = case.but(kv_heads=1, scaling="tensor", v_scale=1.0, layout=layout)
    return _sized(case, c.latent_sizes, n, latent=True)


def _masked(case: Case, **changes: object) -> Case:
    plain = case.but(causal=True, tree=False, chunk=None, prefix_ranges=False)
    return plain.but(**changes) if case.attn_type == "decoder" else case


def _unless_cross(case: Case, **changes: object) -> Case:
    return case if case.attn_type == "encoder_decoder" else case.but(**changes)


_WAYS: dict[str, Callable[[Case, Capabilities, int], Case]] = {
    "window": lambda case, c, n: _unless_cross(case, window=_CHUNKS[n % 7]),
    "softcap": lambda case, c, n: case.but(softcap=30.0),
    "alibi": lambda case, c, n: _unless_cross(case, alibi=True),
    "sinks": lambda case, c, n: case.but(sinks=True),
    "non_causal": lambda case, c, n: case.but(causal=False),
    "csr_table": lambda case, c, n: case.but(csr=case.paged),
    "per_head_scales": lambda case, c, n: _quantized(
        case, c, n, scaling="head", kv_heads=max(2, case.kv_heads)
    ),
    "per_token_head_scales": lambda case, c, n: _quantized(
        case, c, n, scaling="token_head", k_scale=1.0, v_scale=1.0
    ),
    "fp8_query": _fp8_query,
    "fp8_output": lambda case, c, n: case.but(fp8_output=True),
    "uneven_heads": lambda case, c, n: _sized(case, c.uneven_sizes, n, latent=False),
    "mla": _latent,
    "tree_mask": lambda case, c, n: _masked(case, tree=True, window=None, alibi=False),
    "chunked_local": lambda case, c, n: _masked(case, chunk=_CHUNKS[n % 7], window=None),
    "prefix_ranges": lambda case, c, n: _masked(case, prefix_ranges=True),
    "kv_sharing": lambda case, c, n: case.but(shares_cache=case.attn_type == "decoder"),
}


def given(
    case: Case, features: Collection[str], c: Capabilities, variant: int = 0, anew: bool = False
) -> Case:
    """`case` with those of `features` that it can have, and with all that the backend requires.

    With `anew`, one of `features` that it has already is set again, as `variant` says.
    """
    for wanted in (features, c.requires):
        for name in _WAYS:
            if name in wanted and (name not in case.features or (anew and wanted is features)):
                case = _WAYS[name](case, c, variant)
    return case
