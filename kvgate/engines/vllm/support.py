"""Find out what one of vLLM's backends supports, by asking vLLM to build layers with it."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

from kvgate.core import vocabulary
from kvgate.core.errors import CannotRun, located, users_line
from kvgate.core.precision import Precision
from kvgate.engines.blanks import refusing_missing_libraries
from kvgate.engines.vllm import block_sparse, cache, layers, mla, variants
from kvgate.engines.vllm.layers import Refused, Selection
from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features.value_size import sizes

# For each feature that vLLM's layers have, these fields of a case turn it on.
FEATURES: dict[str, dict[str, Any]] = {
    "window": {"window": 128},
    "softcap": {"softcap": 30.0},
    "alibi": {"alibi": True},
    "alibi_sqrt": {"alibi": True, "alibi_sqrt": True},
    "sinks": {"sinks": True},
    "non_causal": {"causal": False},
    "chunked_local": {"chunk": 2**13},
    "prefix_ranges": {"prefix_ranges": True},
    "clamped_ranges": {"prefix_ranges": True, "window": 128, "clamped_ranges": True},
    "kv_sharing": {"shares_cache": True},
    "uneven_heads": {"head_size": 192, "value_size": 128},
}
# The methods by which a backend tells vLLM's selector that it has a feature.
_PROMISES = {
    "window": "supports_sliding_window",
    "sinks": "supports_sink",
    "alibi_sqrt": "supports_alibi_sqrt",
    "non_causal": "supports_non_causal",
}
_PAGE_SIZES = (16, 64, 128, 256, 32, 1)  # These are tried for the plain layer.
# The lengths of lists that are tried. Sparse MLA's kernels read a list in tiles of 128 keys.
_KEYS_IN_A_LIST, _BLOCKS_IN_A_LIST = (128, 256, 2048), (4, 2, 16)


class Support:
    def __init__(self, selection: Selection, backend: Any) -> None:
        self._selection, self._class = selection, backend
        self._refusal = lru_cache(maxsize=4096)(self._refusal_of)
        self.plain = self._plain_layer()
        self._has_prefills = not self.plain.latent or mla.drives_prefills()

    def refusal(self, case: Case) -> str | None:
        """Return why vLLM builds no layer with the settings of this case, or None if it does."""
        return self._refusal(_settings_of(case))

    def _refusal_with(self, **changes: Any) -> str | None:
        layer = self.plain.but(**changes)
        if self.plain.features and (problem := next(layer.problems(), None)):
            return problem
        return self._refusal(layer)

    def _takes(self, **changes: Any) -> bool:
        return self._refusal_with(**changes) is None

    def _refusal_of(self, layer: Case) -> str | None:
        try:
            with refusing_missing_libraries():
                layers.make_any(self._selection, layer)
            if layer.paged:
                cache.chosen_layout(self._class, layer)
        except Refused as refusal:
            return str(refusal)
        except (AttributeError, ImportError, TypeError) as error:
            is_vllms = (users_line(error) or "vllm/").startswith("vllm/")
            hint = f"; {VLLM.written_for}" if is_vllms else ""
            message = f"cannot make a layer of {VLLM.label}: {located(error)}{hint}"
            raise CannotRun(message) from None
        return None

    def _plain_layer(self) -> Case:
        """Return the simplest layer that vLLM gives to this backend."""
        reasons = []
        for layer in _plain_layers(self._class):
            if not (reason := self._refusal(layer)):
                return layer
            reasons.append(reason)
        # A layer that the selector accepted got furthest, so its reason says the most.
        reason = min(reasons, key=lambda each: (each.endswith("not supported"), len(each)))
        name = self._selection.member.name
        advice = "; --arch poses as another GPU" if VLLM.posed and VLLM.is_guess else ""
        raise CannotRun(f"{name} takes no plain layer on this GPU: {reason}{advice}")

    def capabilities(self) -> Capabilities:
        backend, plain, takes = self._class, self.plain, self._takes
        formats = [vocabulary.spelled(VLLM.fp8_dtype()), "float8_e5m2", "int8"]
        scalings = {
            scaling: [name for name in formats if takes(kv_dtype=name, scaling=scaling)]
            for scaling in vocabulary.SCALINGS
        }
        features = {name for name, fields in FEATURES.items() if takes(**fields)}
        features |= {f"per_{name}_scales" for name in ("head", "token_head") if scalings[name]}
        quantizes_query = any(
            self._quantizes_query(plain.but(kv_dtype=name)) for name in scalings["tensor"]
        )
        attn_types = {"decoder"}
        if not plain.features:
            attn_types |= {x for x in vocabulary.ATTN_TYPES if takes(attn_type=x, causal=False)}
        assumes = {"dense_strides", "no_empty_rows"}  # vLLM makes the tensors and the requests
        if plain.topk:
            assumes |= {"full_lists", "distinct_indices"}  # and its indexers make the lists
        if self._selection.member.name == "FLEX_ATTENTION" and VLLM.posed:
            assumes.add("small_pool")  # uncompiled, FlexAttention scores every slot of the pool
        return Capabilities(
            attn_types=attn_types,
            dtypes=[name for name in vocabulary.DTYPES if takes(dtype=name)],
            kv_dtypes={"auto", *(name for names in scalings.values() for name in names)},
            page_sizes=lambda size: _takes_page_size(backend, size),
            head_sizes=lambda size: bool(backend.supports_head_size(size)),
            max_query_len=None if self._has_prefills else 1,
            features=features - {"uneven_heads"} if plain.latent else features,
            requires=plain.features,
            precision=Precision(
                operands="tfloat32", fp8_cache_operands="cache" if quantizes_query else None
            ),
            assumes=assumes,
            reserves_page_zero=True,
            forward_writes_cache=True,
            reads_new_kv=True,
            variants=self._variants(),
            **self._sizes_of_features(),
        )

    def _sizes_of_features(self) -> dict[str, Any]:
        plain, found = self.plain, dict[str, Any]()
        if plain.latent:
            pairs = mla.head_sizes(is_sparse=plain.topk is not None)
            found["latent_sizes"] = [pair for pair in pairs if self._takes(**sizes(*pair))]
        if plain.topk:
            tried = _KEYS_IN_A_LIST if plain.latent else _BLOCKS_IN_A_LIST
            found["topk_sizes"] = [k for k in tried if self._takes(topk=k)]
        if plain.topk_block > 1:
            found["topk_blocks"] = [plain.topk_block]
        return found

    def missing_features(self, is_plugin: bool) -> list[str]:
        """Return a note for each reason why vLLM builds no layer with some feature.

        A plugin that promises a feature and then cannot build it is broken, and must not pass.
        """
        by_reason: dict[str, list[str]] = {}
        for name, fields in FEATURES.items():
            if reason := self._refusal_with(**fields):
                by_reason.setdefault(reason, []).append(name)
                promise = getattr(self._class, _PROMISES.get(name, ""), None)
                can_be_built = name != "alibi_sqrt" or self._takes(alibi=True)
                if is_plugin and not self.plain.features and can_be_built and promise and promise():
                    raise CannotRun(
                        f"{_PROMISES[name]}() is true, but no such layer can be built: {reason}. "
                        "Fix that, or make the method return False"
                    )
        return [f"not tested: {', '.join(names)} ({why})" for why, names in by_reason.items()]

    def _variants(self) -> list[str]:
        other_layouts = cache.layout_names(self._class)[1:]
        found = [variants.NAMED_CACHE_DTYPE, variants.SPECULATION]
        found += [variants.LAYOUT + name for name in other_layouts]
        if self._has_prefills:
            found.append(variants.PROMPT_ENDS)
        if self.plain.latent and self.plain.topk:
            found.append(variants.SPARSE_PREFILL)
        if cache.layouts_for_padding(self._class):
            found.append(variants.PADDED_PAGES)
        return found

    def _quantizes_query(self, layer: Case) -> bool:
        impl = layers.make_any(self._selection, layer).attention.impl
        return bool(getattr(impl, "supports_quant_query_input", False))


def _settings_of(case: Case) -> Case:
    """Return the case with only the fields that vLLM's validation sees."""
    names = ["attn_type", "causal", "dtype", "kv_dtype", "variant"]
    names += ["kv_heads", "gqa_ratio", "head_size", "value_size", "page_size"]
    names += [name for each in case.used_features if each.declarable for name in each.fields]
    return Case.of_checked({name: getattr(case, name) for name in names})


def _plain_layers(backend: Any) -> Iterator[Case]:
    """Yield simple layers of the kind that the backend says it is for."""
    kinds: list[dict[str, Any]] = [{"head_size": size} for size in (128, 256)]
    lists = {"topk": _BLOCKS_IN_A_LIST[0], "topk_block": block_sparse.BLOCK}
    if backend.is_mla():
        kinds = [{"latent": True, **sizes(*pair)} for pair in mla.head_sizes(backend.is_sparse())]
        lists = {"topk": _KEYS_IN_A_LIST[0]}
    for kind, page_size, dtype in product(kinds, _PAGE_SIZES, ("bfloat16", "float16")):
        layer = Case(page_size=page_size, dtype=dtype, gqa_ratio=16, **kind)
        yield layer.but(**lists) if backend.is_sparse() else layer


def _takes_page_size(backend: Any, size: int) -> bool:
    return backend.supports_block_size(size) and cache.kernel_block_size(backend, size) is not None
