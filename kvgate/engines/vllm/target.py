"""Wrap one of vLLM's backend classes as a kvgate backend, and ask vLLM what it supports."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any

from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.errors import CannotRun, located, unknown, users_line
from kvgate.core.precision import Precision
from kvgate.engines.aiter import AITER, unified_attention
from kvgate.engines.blanks import refusing_missing_libraries
from kvgate.engines.steps import layer_of, trial_batch
from kvgate.engines.vllm import cache, layers, metadata, page_layout, variants
from kvgate.engines.vllm.layers import Capacity, Refused, Selection, Weights
from kvgate.engines.vllm.runner import Runner
from kvgate.engines.vllm.startup import VLLM
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.ops.attention.batch import Batch
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case

# For each feature that vLLM's layers have, these fields of a case turn it on.
_FEATURES: dict[str, dict[str, Any]] = {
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


class VllmTarget(Backend):
    slow_to_load = True

    def __init__(self, class_or_name: Any) -> None:
        self._selection = _selected(class_or_name)
        self._class = self._selection.register()
        if VLLM.posed and "Unified" in self._class.get_impl_cls().__name__:
            _load_aiter()
        self._refusal = lru_cache(maxsize=4096)(self._refusal_of)
        self._serving: tuple[object, Runner] | None = None
        plain = self._plain_layer()
        self.capabilities = self._declared(plain)
        self.notes = self._missing_features(plain, is_plugin=not isinstance(class_or_name, str))
        self._page_layout = self._find_page_layout(plain)
        self.stand_ins = _stand_ins(self._class)

    def unsupported(self, case: Case) -> str | None:
        if case.attn_type == "encoder_decoder" and not case.cached:
            idle = any(not queries for queries, _ in case.seqs)
            if idle or "skipped_slots" in case.hazards:
                return "vLLM's cross-attention writes every key of a request, at its first query"
        return self._refusal(_settings_of(case))

    def forward(self, batch: Batch) -> Tensor:
        with refusing_missing_libraries():
            return self._runner_for(batch).step(batch, self._page_layout)

    def _find_page_layout(self, plain: Case) -> str | None:
        """Return the order inside the backend's pages, or None if its cache's shape states it."""
        if plain.latent:
            return None
        case = Case(
            property="write",
            inputs="randn",
            dtype=plain.dtype,
            kv_heads=3,
            head_size=plain.head_size,
            page_size=cache.kernel_block_size(self._class, plain.page_size) or plain.page_size,
            seqs=[(3, 3)],
        )
        batch = trial_batch(case, self.capabilities, VLLM.device.type)
        is_opaque = False
        with suppress(Exception):  # the gate meets the same error again, and reports it
            runner = self._runner_for(batch)
            is_opaque = runner.cache is not None and runner.cache.has_opaque_halves
            if is_opaque:
                runner.step(batch, "nhd")  # this layout copies each half back unchanged
        self._serving = None
        return page_layout.written_by(batch) if is_opaque else None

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

    def _runner_for(self, b: Batch) -> Runner:
        """Return a runner for the batch. It is reused until the settings or the pool change."""
        layer = layer_of(b)
        if missing := layer.features - {*_FEATURES, *self.capabilities.features}:
            raise NotImplementedError(f"vLLM's layers have no {', '.join(sorted(missing))}")
        by_head = (None if x is None else tuple(x.tolist()) for x in (b.alibi_slopes, b.sinks))
        weights, usual = Weights(b.scale, *by_head), Capacity()
        padding = len(b.query) - b.num_actual_tokens
        capacity = Capacity(
            pages=len(b.key_cache) or usual.pages,
            longest=metadata.max_model_len(b),
            seqs=max(usual.seqs, len(b.seq_lens) + padding),
            tokens=max(usual.tokens, len(b.query)),
            graphs=padding > 0,
        )
        if self._serving is None or self._serving[0] != (layer, weights, capacity):
            self._serving = None  # free the old cache before making the new one
            # Only an audit sends a batch that vLLM would refuse.
            forced = self._refusal(_settings_of(layer)) is not None
            runner = Runner(self._selection, layer, weights, capacity, forced)
            self._serving = (layer, weights, capacity), runner
        return self._serving[1]

    def _plain_layer(self) -> Case:
        """Return a layer without features that vLLM gives to this backend."""
        reasons = []
        for layer in _plain_layers(self._class.is_mla()):
            if not (reason := self._refusal(layer)):
                return layer
            reasons.append(reason)
        name, reason = self._selection.member.name, min(reasons, key=len)
        raise CannotRun(f"{name} takes no plain layer on this GPU: {reason}")

    def _declared(self, plain: Case) -> Capabilities:
        backend, latent = self._class, plain.latent

        def takes(**changes: Any) -> bool:
            return not self._refusal(plain.but(**changes))

        formats = [vocabulary.spelled(VLLM.fp8_dtype()), "float8_e5m2", "int8"]
        scalings = {
            scaling: [name for name in formats if takes(kv_dtype=name, scaling=scaling)]
            for scaling in vocabulary.SCALINGS
        }
        features = {name for name, fields in _FEATURES.items() if takes(**fields)}
        features |= {f"per_{name}_scales" for name in ("head", "token_head") if scalings[name]}
        quantizes_query = any(
            self._quantizes_query(plain.but(kv_dtype=name)) for name in scalings["tensor"]
        )
        attn_types = {"decoder"}
        if not latent:
            attn_types |= {x for x in vocabulary.ATTN_TYPES if takes(attn_type=x, causal=False)}
        assumes = {"dense_strides", "no_empty_rows"}  # vLLM makes the tensors and the requests
        if self._selection.member.name == "FLEX_ATTENTION" and VLLM.posed:
            assumes.add("small_pool")  # uncompiled, FlexAttention scores every slot of the pool
        return Capabilities(
            attn_types=attn_types,
            dtypes=[name for name in vocabulary.DTYPES if takes(dtype=name)],
            kv_dtypes={"auto", *(name for names in scalings.values() for name in names)},
            page_sizes=lambda size: _takes_page_size(backend, size),
            head_sizes=lambda size: bool(backend.supports_head_size(size)),
            max_query_len=1 if latent else None,
            features=features - {"uneven_heads"} if latent else features,
            requires={"mla"} if latent else (),
            precision=Precision(
                operands="tfloat32", fp8_cache_operands="cache" if quantizes_query else None
            ),
            assumes=assumes,
            reserves_page_zero=True,
            forward_writes_cache=True,
            reads_new_kv=not latent,
            variants=self._variants(),
        )

    def _missing_features(self, plain: Case, is_plugin: bool) -> list[str]:
        """Return a note for each reason why vLLM builds no layer with some feature.

        A plugin that promises a feature and then cannot build it is broken, and must not pass.
        """
        by_reason: dict[str, list[str]] = {}
        for name, fields in _FEATURES.items():
            if reason := self._refusal(plain.but(**fields)):
                by_reason.setdefault(reason, []).append(name)
                promise = getattr(self._class, _PROMISES.get(name, ""), None)
                can_be_built = name != "alibi_sqrt" or "alibi" in self.capabilities.features
                if is_plugin and not plain.latent and can_be_built and promise and promise():
                    raise CannotRun(
                        f"{_PROMISES[name]}() is true, but no such layer can be built: {reason}. "
                        "Fix that, or make the method return False"
                    )
        return [f"not tested: {', '.join(names)} ({why})" for why, names in by_reason.items()]

    def _variants(self) -> list[str]:
        other_layouts = cache.layout_names(self._class)[1:]
        found = [variants.NAMED_CACHE_DTYPE, variants.SPECULATION]
        found += [variants.LAYOUT + name for name in other_layouts]
        if not self._class.is_mla():  # MLA's prefill is another backend's.
            found.append(variants.PROMPT_ENDS)
        if cache.layouts_for_padding(self._class):
            found.append(variants.PADDED_PAGES)
        return found

    def _quantizes_query(self, layer: Case) -> bool:
        impl = layers.make_any(self._selection, layer).attention.impl
        return bool(getattr(impl, "supports_quant_query_input", False))


def _stand_ins(backend: Any) -> list[str]:
    parts = [
        *VLLM.replaced_parts(),
        "vLLM's model runner and model configuration; torch.compile is off",
        "the CUDA graph of a decode, by calling the layer with the metadata of its capture",
    ]
    if VLLM.posed:
        parts.append("the GPU's tensors, by tensors that are `is_cuda` but whose device is cpu")
    if not VLLM.is_built:
        parts.append(
            "vLLM's compiled cache writes and paged_attention_rocm if called, by the oracle"
        )
    if not cache.spec_gives_strides():
        parts.append("the padded pages of a hybrid model, by pages without padding")
    if backend.is_mla():
        parts.append("MLA's up-projection, by the identity; its prefill is another backend's")
    return parts


def _selected(class_or_name: Any) -> Selection:
    """Find the backend in vLLM's registry. A class replaces the backend whose name it has."""
    members = VLLM.lookup("AttentionBackendEnum").__members__
    if not isinstance(class_or_name, str):
        member = members.get(class_or_name.get_name(), members["CUSTOM"])
        return Selection(member, f"{class_or_name.__module__}.{class_or_name.__qualname__}")
    name = class_or_name.upper().replace("-", "_")
    if name not in members:
        raise CannotRun(unknown(f"backend of {VLLM.label}", name, members))
    return Selection(members[name], members[name].value)


def _load_aiter() -> None:
    """Import AITER from the folder that holds vLLM, or else from where it is installed."""
    holder = VLLM.root.parent
    attend = unified_attention(str(holder) if (holder / "aiter").is_dir() else None)
    AITER.module("ops.triton.unified_attention").unified_attention = partial(AITER.call, attend)


def _settings_of(case: Case) -> Case:
    """Return the case with only the fields that vLLM's validation sees."""
    names = ["attn_type", "causal", "dtype", "kv_dtype", "variant"]
    names += ["kv_heads", "gqa_ratio", "head_size", "value_size", "page_size"]
    names += [name for each in case.used_features if each.declarable for name in each.fields]
    return Case.of_checked({name: getattr(case, name) for name in names})


def _plain_layers(latent: bool) -> Iterator[Case]:
    sizes: dict[str, Any] = (
        {"head_size": 576, "value_size": 512, "latent": True} if latent else {"head_size": 128}
    )
    for page_size, dtype in product((16, 64, 128, 32, 1), ("bfloat16", "float16")):
        yield Case(page_size=page_size, dtype=dtype, gqa_ratio=8, **sizes)


def _takes_page_size(backend: Any, size: int) -> bool:
    return backend.supports_block_size(size) and cache.kernel_block_size(backend, size) is not None
