"""Subclasses of SGLang's backends, as a plugin would write them. Most have a fault in the glue."""

from copy import copy
from unittest import mock

import torch
from sglang.srt.layers.attention import qwen_sparse_attn_backend as qsa
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend


class Sound(TritonAttnBackend):
    def forward_extend(self, *args, **kwargs):
        return super().forward_extend(*args, **kwargs)


class WiderDecodeWindow(TritonAttnBackend):
    """Sound too: it fixes the decode that reads one key too few."""

    def _window_rails(self, *args, with_offsets, **kwargs):
        lengths = self.window_lengths
        if not with_offsets:
            self.window_lengths = {name: length + 1 for name, length in lengths.items()}
        try:
            return super()._window_rails(*args, with_offsets=with_offsets, **kwargs)
        finally:
            self.window_lengths = lengths


class RowsInBatchOrder(TritonAttnBackend):
    """The metadata takes request i to have row i + 1 of the table."""

    def init_forward_metadata(self, forward_batch):
        forward_batch = copy(forward_batch)
        forward_batch.req_pool_indices = 1 + torch.arange(forward_batch.batch_size)
        super().init_forward_metadata(forward_batch)


class MetadataOfTheFirstStep(TritonAttnBackend):
    """Only a backend that lasts across steps can show this."""

    def init_forward_metadata(self, forward_batch):
        if self.forward_metadata is None:
            super().init_forward_metadata(forward_batch)


class WindowWritesUntranslated(TritonAttnBackend):
    """A windowed layer writes at the full pool's slot numbers, as far as they fit."""

    def _set_window_write_ids(self, forward_batch, rails):
        for rail in rails.values():
            rail.out_cache_loc = forward_batch.out_cache_loc % self.token_to_kv_pool.size_swa


class WriteWithoutScales(TritonAttnBackend):
    def _set_kv_buffer(self, forward_batch, layer, loc_info, k, v, k_scale=None, v_scale=None):
        super()._set_kv_buffer(forward_batch, layer, loc_info, k, v)


class ScalesKeysInPlace(TritonAttnBackend):
    """The write is right, but the prefill then attends to keys that were divided by their scale."""

    def _forward_extend_kernel(self, layer, q, k, *args, **kwargs):
        return super()._forward_extend_kernel(layer, q, k / layer.k_scale, *args, **kwargs)


class AttendsBeforeItWrites(TritonAttnBackend):
    """A prefill reads its own tokens from the cache, and only afterwards writes them there."""

    def forward_extend(self, q, k, v, layer, forward_batch, save_kv_cache=True):
        slots = forward_batch.out_cache_loc
        pool = self.token_to_kv_pool
        buffers = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
        scales = layer.k_scale_float, layer.v_scale_float
        held = [(x[slots].float() * s).to(q.dtype) for x, s in zip(buffers, scales, strict=True)]
        output = super().forward_extend(q, *held, layer, forward_batch, False)
        super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache)
        return output


class NewMetadataForEachReplay(TritonAttnBackend):
    """A CUDA graph goes on reading the metadata of its capture."""

    def init_forward_metadata_out_graph(self, forward_batch, in_capture=False):
        if in_capture:
            super().init_forward_metadata_out_graph(forward_batch, in_capture)
            self.forward_metadata.kv_indptr = self.forward_metadata.kv_indptr.clone()
        else:
            super().init_forward_metadata_out_graph(forward_batch, in_capture=True)


class DropsSinks(TritonAttnBackend):
    def forward_extend(self, *args, sinks=None, **kwargs):
        return super().forward_extend(*args, **kwargs)


class NoEncoderWrite(TorchNativeAttnBackend):
    def forward_extend(self, q, k, v, layer, forward_batch, save_kv_cache=True):
        save = save_kv_cache and not layer.is_cross_attention
        return super().forward_extend(q, k, v, layer, forward_batch, save)


class OnlyForMla(TritonAttnBackend):
    """This one is sound. Like the MLA backends, it takes the rotary channels apart."""

    def __init__(self, runner):
        assert runner.use_mla_backend
        super().__init__(runner)

    def forward(self, q, k, v, *args, q_rope, k_rope, **kwargs):
        q, k = torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1)
        return super().forward(q, k, v, *args, **kwargs)


class QsaWithoutItsReference(qsa.QwenSparseAttnBackend):
    """This one is sound where it runs its kernels."""

    def forward(self, *args, **kwargs):
        with mock.patch.object(qsa, "qsa_sparse_attention", None):
            return super().forward(*args, **kwargs)
