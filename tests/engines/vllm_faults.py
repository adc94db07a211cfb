"""vLLM's TRITON_ATTN as a plugin would subclass it, each time with one line of its glue changed."""

import inspect
import textwrap

from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)


def edited(base, method, old, new):
    source = textwrap.dedent(inspect.getsource(getattr(base, method)))
    assert source.count(old) == 1, f"{method} has {source.count(old)} of: {old}"
    members = {}
    exec(source.replace(old, new), vars(triton_attn), members)
    return type(f"Edited{base.__name__}", (base,), members)


def in_impl(*edit):
    impl = edited(TritonAttentionImpl, *edit)
    return staticmethod(lambda: impl)


def in_builder(*edit):
    builder = edited(TritonAttentionMetadataBuilder, *edit)
    return staticmethod(lambda: builder)


class Sound(TritonAttentionBackend):
    pass


class NoEncoderGuard(TritonAttentionBackend):
    get_impl_cls = in_impl("do_kv_cache_update", "if self.attn_type in (", "if None in (")


class DropsSoftcap(TritonAttentionBackend):
    get_impl_cls = in_impl("forward", "softcap=self.logits_soft_cap", "softcap=0")


class WindowOneWider(TritonAttentionBackend):
    get_impl_cls = in_impl("__init__", "(sliding_window - 1, 0)", "(sliding_window, 0)")


class WritesValuesWithKeyScale(TritonAttentionBackend):
    get_impl_cls = in_impl("do_kv_cache_update", "layer._v_scale", "layer._k_scale")


class KnowsOneSpellingOfFp8(TritonAttentionBackend):
    get_impl_cls = in_impl(
        "forward", "is_quantized_kv_cache(self.kv_cache_dtype)", 'self.kv_cache_dtype == "fp8"'
    )


class AlwaysCausal(TritonAttentionBackend):
    get_builder_cls = in_builder("build", "causal=common_attn_metadata.causal", "causal=True")


class TableOfTheFirstStep(TritonAttentionBackend):
    """Only a builder that lasts across steps can show this."""

    get_builder_cls = in_builder(
        "build",
        "block_table=block_table_tensor",
        "block_table=vars(self).setdefault(str(block_table_tensor.shape), block_table_tensor)",
    )
