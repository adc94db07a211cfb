"""What a model hands to transformers' attention interface during a step on the meta device.

kvgate reads a model's modules and never runs them, so this is evidence that it does not share.
"""

import inspect
import re
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers import masking_utils

NAME = "recorded"
TOKENS, ENCODER_TOKENS = 6, 10
_PRESCALED = r"\* self\.scaling|self\.scaling \*"
_FAR = 2**21  # a position past every window


class Call(NamedTuple):
    kind: str  # causal, bidirectional or cross
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    window: int | None
    chunk: int | None
    softcap: float | None
    sinks: bool


class _Recorder:
    def __init__(self):
        self.calls, self.masks = {}, {}

    def mask(self, batch_size, q_length, kv_length, mask_function, dtype=None, **_):
        mask = torch.empty(batch_size, 1, q_length, kv_length, dtype=dtype, device="meta")
        self.masks[id(mask)] = mask, mask_function
        return mask

    def attend(self, module, query, key, value, attention_mask=None, *_, **given):
        causal = given.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        window = chunk = None
        if id(attention_mask) in self.masks:
            causal, window, chunk = _shape_of(self.masks[id(attention_mask)][1])
        window = given.get("sliding_window") or window  # which is what a kernel is told
        kind = "causal" if causal else "bidirectional"
        if query.shape[2] == TOKENS != key.shape[2] and not causal:
            kind = "cross"
        scale = given.get("scaling") or query.shape[-1] ** -0.5
        if scale == 1 and re.search(_PRESCALED, inspect.getsource(type(module).forward)):
            scale = module.scaling  # it has scaled the query already
        shapes = query.shape[1], key.shape[1], query.shape[-1], value.shape[-1]
        sinks = given.get("s_aux") is not None
        call = Call(kind, *shapes, float(scale), window, chunk, given.get("softcap"), sinks)
        self.calls[call] = None
        output = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[-1])
        return output, None


def _shape_of(mask_function):
    """Whether a mask is causal, and its window and chunk, from which keys far queries see."""
    closure = _closure(mask_function)

    def sees(query, key):
        return bool(mask_function(*torch.tensor([0, 0, query, key], device="cpu")))

    if "chunk_size" in closure:  # its padding is on the meta device, so it cannot be called
        return True, None, closure["chunk_size"]
    causal = not sees(_FAR, _FAR + 1)
    if sees(_FAR, 0):
        return causal, None, None
    seen, unseen = 0, _FAR
    while unseen - seen > 1:
        middle = (seen + unseen) // 2
        seen, unseen = (middle, unseen) if sees(_FAR, _FAR - middle) else (seen, middle)
    return causal, unseen, None


def _closure(function):
    found = dict(inspect.getclosurevars(function).nonlocals)
    for inner in found.get("mask_functions", ()):
        found |= _closure(inner)
    return found


def calls_of(model):
    """The distinct calls of one step. Raises whatever the model does if it cannot run so."""
    recorder = _Recorder()
    transformers.AttentionInterface.register(NAME, recorder.attend)
    transformers.AttentionMaskInterface.register(NAME, recorder.mask)
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation_internal = NAME
            config._experts_implementation_internal = "batched_mm"  # the others read the routing
        if isinstance(module, torch.nn.ModuleList):
            _run_equal_layers_once(module)
    # The search for packed sequences reads the positions, which have no values here.
    unpacked = mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None)
    with unpacked, torch.no_grad(), torch.device("meta"):
        model.eval()(**_inputs(model))
    return list(recorder.calls)


def _run_equal_layers_once(layers):
    """A layer that is built and called like an earlier one returns that one's output."""
    outputs = {}

    def once(layer, forward):
        def run(*args, **given):
            inputs = [*args, *given.values()]
            masks = [id(x) for x in inputs[1:] if torch.is_tensor(x) and x.ndim == 4]
            shapes = [x.shape for x in inputs if torch.is_tensor(x)]
            key = repr((_settings(layer), masks, shapes))
            if key not in outputs:
                outputs[key] = forward(*args, **given)
            return outputs[key]

        return run

    for layer in layers:
        if layer is not None:
            layer.forward = once(layer, layer.forward)


def _settings(layer):
    return [
        (name, value)
        for module in layer.modules()
        for name, value in [("class", type(module).__name__), *vars(module).items()]
        if isinstance(value, int | float | str | None) and not re.search("_idx?$|index$", name)
    ]


def _inputs(model):
    config, accepted = model.config, inspect.signature(model.forward).parameters
    ids = torch.zeros(1, TOKENS, dtype=torch.long)
    inputs = {"use_cache": False} if "use_cache" in accepted else {}
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.zeros(1, getattr(config, "num_channels", 3), *size)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.zeros(1, 4000)
    elif model.main_input_name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 100)
        inputs["input_features"] = torch.zeros(1, getattr(config, "num_mel_bins", 80), frames)
    elif "decoder_input_ids" in accepted:
        inputs["input_ids"] = torch.zeros(1, ENCODER_TOKENS, dtype=torch.long)
    else:
        inputs["input_ids"] = ids
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids
    return inputs
