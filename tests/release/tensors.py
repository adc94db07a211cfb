"""A digest of everything that a backend is given for a case."""

import dataclasses
import hashlib

import torch

from kvgate.adapters.loading import load
from tests.helpers import verdict

RELEASED_FIELDS = """
query output key value slot_mapping key_cache value_cache block_table kv_indptr kv_indices
kv_last_page_lens query_start_loc seq_lens num_actual_tokens max_query_len max_seq_len page_size
attn_type causal scale window softcap alibi_slopes sinks k_scale v_scale layout q_scale output_scale
latent tree_mask chunk prefix_ranges shares_cache positions cos_sin rope_style
"""
METHODS = "update_cache", "rope_and_update_cache", "copy_pages", "merge_states"


def digest(case):
    """Of the first call, or of every call of a life cycle."""
    backend, calls = load("reference"), []
    features = {*backend.capabilities.features, "wide_strides"}
    backend.capabilities = dataclasses.replace(backend.capabilities, features=features)

    def recording(method):
        def call(*arguments):
            calls.append(b"".join(map(_bytes, arguments)))
            return method(*arguments)

        return call

    for name in METHODS:
        setattr(backend, name, recording(getattr(backend, name)))
    verdict(backend, case)
    assert calls, "the case was not run"
    return hashlib.sha256(b"".join(calls if case.script else calls[:1])).hexdigest()[:12]


def _bytes(value):
    if dataclasses.is_dataclass(value):
        parts = []
        for name in RELEASED_FIELDS.split():
            field = getattr(value, name, None)  # Only RoPE's batch has the last three.
            if isinstance(field, torch.Tensor) and field.ndim > 2 and len(field) > 2**14:
                parts.append(repr(field.stride()).encode())
                field = _words(field)[value.kv_indices.long()]  # the used pages of a huge pool
            parts.append(_bytes(field))
        return b"".join(parts)
    if isinstance(value, torch.Tensor):
        head = repr((value.dtype, tuple(value.shape), value.stride()))
        return head.encode() + _words(value).numpy().tobytes()
    return repr(value).encode()


def _words(tensor):
    """NaN has many encodings, and which one a conversion gives depends on the processor."""
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    if tensor.is_floating_point() and tensor.numel() < 2**24:
        return tensor.double().nan_to_num(1e300).view(torch.int64)
    return tensor.view(words[tensor.element_size()])
