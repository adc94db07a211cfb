"""What `--model` reads of each architecture's default config, against what the model does."""

import math
import zlib
from collections import Counter

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kvgate.models import building, modules  # noqa: E402
from tests.models import tracing  # noqa: E402

_KINDS = {"decoder": "causal", "encoder_decoder": "cross"}

# Those that disagree, and why. Each is counted as disagreeing, and must go on doing so.
DIFFERENCES = {
    "a layer was read that this step does not run, or that does not use the interface": (
        "bigbird_pegasus csm evolla EvollaModel longt5 maskformer pegasus_x phi4_multimodal_vision "
        "pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4"
    ),
    "it is causal only when given a padding mask": (
        "aimv2 aimv2_text_model videoprism videoprism_text_model"
    ),
    "its window is kept by the cache, or has two sides of different sizes": (
        "moonshine_streaming_encoder moshi unlimited_ocr unlimited_ocr_text"
    ),
    "it also attends across its residual streams": (
        "inkling2 inkling2_text inkling2_loop inkling2_loop_text"
    ),
    "its heads change size within a module": "sam2_hiera_det_model sam2_vision_model",
    "its latent rows are longer than a case's 1,024 channels": "dots3_note dots3_note_text",
    "its decoder attends to its own keys and the encoder's at once": "t5gemma2",
    "it has a detector's decoder, which is not causal": "rt_detr",
}
_KNOWN = {name for names in DIFFERENCES.values() for name in names.split()}


def as_call(layer):
    kind = _KINDS.get(layer.attn_type, "bidirectional")
    shapes = layer.heads, layer.kv_heads, layer.head_size, layer.value_channels
    options = layer.window, layer.chunk, layer.softcap, layer.sinks
    return tracing.Call(kind, *shapes, round(layer.softmax_scale, 6), *options)


def is_latent(layer, ranks):
    """With no rotary part, an MLA decode is a plain layer of one KV head as wide as the rank."""
    return layer.latent or (layer.kv_heads == 1 and layer.head_size in ranks)


def agrees_with_calls(layers, calls, ranks=()):
    """A step with no image or sound runs no cross-attention, and transformers expands MLA."""
    called = {call._replace(scale=round(call.scale, 6)) for call in calls}
    read = {as_call(layer) for layer in layers if not is_latent(layer, ranks)}
    return called <= read and all(call.kind == "cross" for call in read - called)


def agrees_with_projections(layers, model):
    """Some weight must give each layer's queries, alone or fused with its keys and values."""
    weights = [
        weight
        for path, weight in model.named_parameters()
        if weight.ndim > 1 and ("att" in path.lower() or "_proj" in path)
    ]
    widths = {size for weight in weights for size in (*weight.shape, math.prod(weight.shape[1:]))}

    def projected(layer):
        query, key = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
        return query + 2 * key in widths or {query, key} <= widths

    return all(projected(layer) for layer in layers if not layer.latent)


def builds_without_kvgate(name):
    try:
        with torch.device("meta"):
            transformers.AutoModel.from_config(transformers.CONFIG_MAPPING[name]())
    except Exception:
        return False
    return True


def outcome(name):
    try:
        model = building.language_model(building.config_of({"model_type": name}))
    except Exception:
        return "disagrees" if builds_without_kvgate(name) else "not built"
    try:
        layers = modules.layers_in(model).cases
    except ValueError:
        layers = ()
    try:
        calls = tracing.calls_of(model)
    except Exception:  # it needs other inputs, or their values
        calls = []
    if not layers:
        return "refused, though it attends" if calls else "refused"
    if calls:
        ranks = {getattr(module, "kv_lora_rank", None) for module in model.modules()}
        return "agrees with calls" if agrees_with_calls(layers, calls, ranks) else "disagrees"
    return "agrees with projections" if agrees_with_projections(layers, model) else "disagrees"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "tenths",
    [pytest.param(range(1, 10), marks=pytest.mark.outside_ci), range(1)],
    ids=["nine_tenths", "last_tenth"],
)
def test_layers_agree_with_the_modules_that_transformers_builds(tenths, monkeypatch):
    """Run with -s for the counts. The last tenth was not looked at while the reader was written."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    every = sorted(transformers.CONFIG_MAPPING.keys())
    outcomes = {x: outcome(x) for x in every if zlib.crc32(x.encode()) % 10 in tenths}
    counts = Counter(outcomes.values())
    print(f"\ntransformers {transformers.__version__}, {len(outcomes)} configs: {dict(counts)}")
    wrong = {x for x, found in outcomes.items() if found.startswith(("disagrees", "refused, "))}
    assert not wrong ^ (_KNOWN & outcomes.keys())
    assert counts["agrees with calls"] > len(outcomes) / 3
