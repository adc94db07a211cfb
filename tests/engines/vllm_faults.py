"""vLLM's backends as a plugin would subclass them. Most have one fault in their glue."""

import inspect
import textwrap

import torch
from vllm import _C
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills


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


def around_forward(wrapper):
    """Returns a `get_impl_cls` whose forward calls `wrapper(attend, write, kv_cache, metadata)`."""

    class Impl(TritonAttentionImpl):
        def forward(self, layer, query, key, value, kv_cache, metadata, output, **options):
            def attend():
                arguments = layer, query, key, value, kv_cache, metadata, output
                TritonAttentionImpl.forward(self, *arguments, **options)

            def write():
                self.do_kv_cache_update(layer, key, value, kv_cache, metadata.slot_mapping)

            wrapper(attend, write, kv_cache, metadata)
            return output

    return staticmethod(lambda: Impl)


def before_build(change, **members):
    """Returns a `get_builder_cls` whose build first calls `change(builder, common_metadata)`."""

    def build(self, common_prefix_len, common, fast_build=False):
        common = change(self, common) or common
        return TritonAttentionMetadataBuilder.build(self, common_prefix_len, common, fast_build)

    builder = type("Builder", (TritonAttentionMetadataBuilder,), {"build": build, **members})
    return staticmethod(lambda: builder)


class WritesInForward(TritonAttentionBackend):
    """This one is sound."""

    forward_includes_kv_cache_update = True

    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        write()
        attend()


class AttendsBeforeItWrites(WritesInForward):
    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        attend()
        write()


class LateLatentWrite(TritonMLAImpl):
    def do_kv_cache_update(self, *args, **kwargs):
        self.write = lambda: TritonMLAImpl.do_kv_cache_update(self, *args, **kwargs)

    def forward_mqa(self, *args, **kwargs):
        result = super().forward_mqa(*args, **kwargs)
        self.write()
        return result


class MlaAttendsBeforeItWrites(TritonMLABackend):
    get_impl_cls = staticmethod(lambda: LateLatentWrite)


def require_decodes_first(builder, common):
    leading = split_decodes_and_prefills(common)[0]
    assert leading == (common.query_start_loc_cpu.diff() <= 1).sum(), "a decode follows a prefill"


class NeedsDecodesFirst(TritonAttentionBackend):
    """This one is sound."""

    get_builder_cls = before_build(require_decodes_first, reorder_batch_threshold=1)


class CopiesTheLengths(TritonAttentionBackend):
    """A CUDA graph goes on reading the copy that was made for its capture."""

    @before_build
    def get_builder_cls(builder, common):
        return common.replace(seq_lens=common.seq_lens.clone())


class NeedsAQueryInEveryRequest(TritonAttentionBackend):
    """The requests that pad a CUDA graph have none."""

    @before_build
    def get_builder_cls(builder, common):
        assert common.query_start_loc_cpu.diff().all()


class TakesTheLongestLengthAsExact(TritonAttentionBackend):
    """A CUDA graph is captured with the model's longest length."""

    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        metadata.seq_lens[metadata.seq_lens.argmax()] = metadata.max_seq_len
        attend()


class TakesTheUpperBoundAsExact(TritonAttentionBackend):
    @before_build
    def get_builder_cls(builder, common):
        common.seq_lens.copy_(common.seq_lens_cpu_upper_bound)


class BlocksOf16(TritonAttentionBackend):
    """This one is sound. vLLM splits a larger page for it."""

    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [16])

    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        assert kv_cache.shape[2] == 16
        attend()


class TakesPagesForBlocks(BlocksOf16):
    """It cuts the block table to as many columns as the longest request has pages."""

    @before_build
    def get_builder_cls(builder, common):
        pages = -(-common.max_seq_len // builder.vllm_config.cache_config.block_size)
        common.block_table_tensor[:, pages:] = 0


class DensePagesImpl(TritonAttentionImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        dense = kv_cache.as_strided(kv_cache.shape, (kv_cache[0].numel(), *kv_cache.stride()[1:]))
        super().do_kv_cache_update(layer, key, value, dense, slot_mapping)


class TakesPagesToBeDense(TritonAttentionBackend):
    get_impl_cls = staticmethod(lambda: DensePagesImpl)


class WritesToAnotherLayer(TritonAttentionBackend):
    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        attend()
        kv_cache.as_strided([1], [1], kv_cache.storage_offset() - 1).fill_(1)


class WrongOnlyOnAGpu(TritonAttentionBackend):
    """Its own kernel does nothing, and its fallback for a CPU is right."""

    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        if not kv_cache.is_cuda:
            attend()


class FlashAttention(FlashAttentionBackend):
    """Its kernels are compiled operations."""


class CallsABlankModule(TritonAttentionBackend):
    """Where vLLM is not built, kvgate puts a blank in the place of `_C`."""

    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        _C.attend(kv_cache)


class CallsAGpuOperation(TritonAttentionBackend):
    @around_forward
    def get_impl_cls(attend, write, kv_cache, metadata):
        torch.ops.aten._cslt_compress(kv_cache)


class RocmLike(TritonAttentionBackend):
    """Its name suggests an AMD GPU, and the imports of this module do not."""


class RefusesWindowsImpl(TritonAttentionImpl):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        assert self.sliding_window[0] < 0


class BreaksItsPromiseOfWindows(TritonAttentionBackend):
    get_impl_cls = staticmethod(lambda: RefusesWindowsImpl)


class HasNoWindows(BreaksItsPromiseOfWindows):
    supports_sliding_window = classmethod(lambda cls: False)
