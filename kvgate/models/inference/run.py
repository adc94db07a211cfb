"""Run a Hugging Face model inside a worker, with a backend for its attention and its cache.

The model runs three times on the same tokens: stock, with the oracle, and with the target. All but
attention stays in fp32 on the CPU, so the oracle's run shows what the dtypes alone cost. In the
target's run, a short request and a long one share the prompt's batches.
"""

import traceback
from collections import Counter
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from kvgate.core.errors import CannotRun, described
from kvgate.models.inference import Departure, Inference, InferenceResult
from kvgate.models.inference import calls as model_calls
from kvgate.models.inference.attention import Attention, Departed
from kvgate.models.inference.pretrained import Pretrained
from kvgate.models.inference.requests import others_for, usual_length
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.inputs import captured
from kvgate.properties.ops.attention.judge import bounds
from kvgate.properties.ops.attention.problem import Problem

_ERROR_RATIO = 4  # a sound kernel's error in the logits is at most this many times the oracle's
# The most that the oracle's logits may differ from stock's, with a wide and a quantized cache.
_FAITHFUL, _FAITHFUL_IF_QUANTIZED = 0.1, 0.5


def run_model(tested: BackendUnderTest, inference: Inference) -> InferenceResult:
    """Run the model. The target's errors become failures, so any other error is CannotRun."""
    try:
        with torch.no_grad():
            return _run_model(tested, inference)
    except CannotRun:
        raise
    except Exception as error:
        raise CannotRun(
            f"{inference.name} could not be run, through no fault of the target: "
            f"{described(error)}\n{traceback.format_exc()}"
        ) from None


def _run_model(tested: BackendUnderTest, inference: Inference) -> InferenceResult:
    serving = inference.serving
    model = Pretrained(
        inference.name, inference.prompt, inference.audio, inference.tokens, serving.page_size
    )
    stock, tokens = model.run(None)

    def error(logits: Tensor) -> float:
        return float(((logits - stock).norm() / stock.norm()).nan_to_num(1e9, 1e9))

    oracle = Attention(model, serving, tested, others=None)
    floor = error(model.run(oracle, tokens)[0])
    if not oracle.calls:
        raise CannotRun(f"{inference.name} does not use transformers' attention interface")
    if floor > (_FAITHFUL_IF_QUANTIZED if serving.quantized else _FAITHFUL):
        raise CannotRun(
            f"even with the oracle, {inference.name} is {floor:.0%} from stock in these dtypes"
        )

    windows = {call.case.window for call in oracle.calls if call.case.window}
    others = others_for(model, windows, inference.context, serving.dtype)
    attention = Attention(model, serving, tested, others)
    departure, own, theirs = None, 0.0, list[int]()
    try:
        logits, theirs = model.run(attention, tokens)
        own = error(logits)
    except Departed as departed:
        departure = _with_capture(departed, Path(inference.capture))

    calls = attention.calls
    r = bounds.Roundoff.of(Problem([], serving.dtype), tested.capabilities.precision)
    coarser = max(r.weights, r.query, r.scores) / r.output
    return InferenceResult(
        calls=dict(Counter(call.case.attn_type for call in calls if call.outcome == "judged")),
        refused=model_calls.reasons(calls, "refused"),
        inconclusive=model_calls.reasons(calls, "inconclusive"),
        largest=model_calls.largest(calls),
        left_out=[] if departure else _left_out(model, attention, others.long.length),
        unchecked=[] if departure else list(model_calls.gaps(calls)),
        margin=attention.margin,
        departure=departure,
        errors=(own, floor),
        allowed=_ERROR_RATIO * coarser * max(floor, 1e-5),
        tokens=(tokens, theirs),
        text=model.decode(tokens),
    )


def _with_capture(departed: Departed, path: Path) -> Departure:
    """Save the tensors of the call that failed, if it gave an output."""
    if not (departed.step and departed.step.attended):
        return departed.departure
    captured.save_placed(path, departed.step.placed.host, departed.step.output)
    return replace(departed.departure, captured=captured.load(path).case)


def _left_out(model: Pretrained, attention: Attention, context: int) -> list[str]:
    """Return a phrase for each part of the model that the run did not judge."""
    from kvgate.models import modules  # which loads transformers

    phrases = list(model_calls.not_judged(attention.calls))
    if context < usual_length(model):
        phrases.append(f"long contexts, as --context is {context}")
    try:
        layers = modules.layers_in(model.module, attention.modules)
    except ValueError as error:
        return [*phrases, f"any layer that made no call, as the model cannot be read ({error})"]
    return [*layers.left_out, *phrases, *model_calls.never_tried(attention.calls, layers.cases)]
