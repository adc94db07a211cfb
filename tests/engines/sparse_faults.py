"""vLLM's MLA and sparse backends as a plugin would subclass them, each with one fault."""

import torch
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl
from vllm.v1.attention.backends.mla.xpu_mla_sparse import (
    XPUMLASparseBackend,
    XPUMLASparseMetadataBuilder,
)


class WithoutContext(TritonMLAImpl):
    def forward_mha(self, q, latent, rotary, cache, metadata, *args, **kwargs):
        metadata.prefill.chunked_context = None
        return super().forward_mha(q, latent, rotary, cache, metadata, *args, **kwargs)


class PrefillIgnoresItsContext(TritonMLABackend):
    get_impl_cls = staticmethod(lambda: WithoutContext)


class QuartersSwapped(TritonMLAImpl):
    def forward_mqa(self, *args):
        output, lse = super().forward_mqa(*args)
        return torch.cat([output[..., :256], output[..., 384:], output[..., 256:384]], -1), lse


class SwapsTwoQuartersOfTheLatent(TritonMLABackend):
    """With DeepSeek's sizes, those quarters hold the same numbers in another order."""

    get_impl_cls = staticmethod(lambda: QuartersSwapped)


class LastChannelLost(TritonMLAImpl):
    def do_kv_cache_update(self, latent, *args):
        return super().do_kv_cache_update(latent.index_fill(1, torch.tensor(511), 0), *args)


class WritesZeroInTheLastChannel(TritonMLABackend):
    """With DeepSeek's sizes, that channel is not in the copy that the gate reads back."""

    get_impl_cls = staticmethod(lambda: LastChannelLost)


class OneRequest(XPUMLASparseMetadataBuilder):
    def build(self, *args, **kwargs):
        metadata = super().build(*args, **kwargs)
        metadata.req_id_per_token.zero_()
        return metadata


class ListsReadTheFirstRequest(XPUMLASparseBackend):
    get_builder_cls = staticmethod(lambda: OneRequest)
