"""Inside a worker: a Hugging Face model, with a backend for its attention and its cache.

The model runs three times on the same tokens: stock, with the oracle, and with the target. All but
attention stays in fp32 on the CPU, so the oracle's run shows what the dtypes alone cost.
"""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor

from kvgate.adapters.oracle import Reference
from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.properties.checks.model_layer import Layer
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest, Stopped
from kvgate.properties.diagnosis import residual
from kvgate.properties.inputs import captured
from kvgate.properties.judge import bounds
from kvgate.properties.problem import Problem
from kvgate.properties.spec.case import Case
from kvgate.runner import protocol
from kvgate.runner.pretrained import Pretrained

_TIMES_THE_ORACLES = 4  # error in the logits, which a sound kernel's own rounding stays within
_FAITHFUL = {
    False: 0.1,
    True: 0.5,
}  # the most that the oracle may differ from stock, by `quantized`


class _Departed(Exception):
    def __init__(self, where: str, case: Case, failure: Failure, step: Step | None = None) -> None:
        self.departure, self.step = (where, case, failure), step


class _Attention:
    """Called as transformers calls any attention function."""

    def __init__(
        self, model: Pretrained, serving: Case, tested: BackendUnderTest | None, device: str
    ) -> None:
        self.model, self.serving, self.tested = model, serving, tested
        oracle = Reference()
        layout = tested.capabilities.layout if tested else "nhd"
        oracle.capabilities = dataclasses.replace(oracle.capabilities, layout=layout)
        self.oracle = BackendUnderTest(oracle, oracle.capabilities, device)
        self.names = {module: name for name, module in model.module.named_modules()}
        self.layers: dict[str, Layer] = {}
        self.caveats: set[str] = set()
        self.calls, self.refused, self.margin = Counter[str](), Counter[str](), 0.0

    def __call__(self, module: Any, *given: Any, **more: Any) -> tuple[Tensor, None]:
        name, rows = self.names[module], tuple(x[0].transpose(0, 1) for x in given[:3])
        if given[3] is not None or more.get("position_bias") is not None:
            raise CannotRun(f"{name} takes a mask or a bias of its own, which a batch cannot hold")
        longest = len(rows[1]) + self.model.tokens
        layer = self.layers.setdefault(
            name, Layer(longest, self.serving.page_size, len(self.layers))
        )
        case, sinks = self._case(name, module, rows, more, layer), more.get("s_aux")
        if problem := case.contradiction():
            raise CannotRun(f"{name}: {problem}")
        reason = self.tested and self.tested.refusal(case)
        if self.tested is None or reason:
            self.refused.update([reason] if reason else [])
            return layer.step(self.oracle, case, rows, sinks).returned.float()[None], None
        where = f"{name}, with {case.tokens} queries on {case.keys} keys"
        try:
            step = layer.step(self.tested, case, rows, sinks)
        except Stopped as stop:
            raise _Departed(where, case, stop.failure) from None
        judged = step.judge()
        self.calls[case.attn_type] += 1
        for failure in judged.failures[:1]:
            token = residual.from_step(step, failure.row).lines if failure.row else ()
            message = "\n".join([failure.message, *token])
            raise _Departed(
                where, case, Failure(failure.code, message, failure.location, failure.row), step
            )
        self.caveats.update(judged.caveats)
        self.margin = max([self.margin, *judged.margins.values()])
        return step.returned.float()[None], None

    def _case(
        self, name: str, module: Any, rows: tuple[Tensor, ...], more: dict[str, Any], layer: Layer
    ) -> Case:
        query, key, value = rows
        if "encoder_attn" in name or "cross" in name.lower():
            attn_type = "encoder_decoder"
        elif getattr(module, "is_causal", False):
            attn_type = "decoder"
        else:
            attn_type = "encoder" if self.model.kind == "speech" else "encoder_only"
        if attn_type == "decoder" and len(key) != self.model.position:
            raise CannotRun(f"{name} keeps a shorter cache than its window allows here")
        case = self.serving.but(
            property="accuracy",
            inputs="randn",  # which the model's activations replace
            attn_type=attn_type,
            causal=attn_type == "decoder",
            kv_heads=key.shape[1],
            gqa_ratio=query.shape[1] // key.shape[1],
            head_size=query.shape[2],
            value_size=value.shape[2] if value.shape[2] != query.shape[2] else None,
            window=more.get("sliding_window"),
            softcap=more.get("softcap"),
            sinks=more.get("s_aux") is not None,
            scale=more.get("scaling"),
            seqs=((len(query), len(key)),),
            cached=attn_type == "encoder_decoder" and layer.written,
            hazards=("shuffled_pages",),
        )
        return case if case.paged else case.but(kv_dtype="auto", hazards=())


def run_model(tested: BackendUnderTest, request: protocol.RunModel) -> protocol.ModelRan:
    serving = request.serving
    model = Pretrained(
        request.name, request.prompt, request.audio, request.tokens, serving.page_size
    )
    stock, tokens = model.run(None)

    def error(logits: Tensor) -> float:
        return float(((logits - stock).norm() / stock.norm()).nan_to_num(1e9, 1e9))

    oracle = _Attention(model, serving, None, tested.device)
    floor = error(model.run(oracle, tokens)[0])
    if not oracle.layers:
        raise CannotRun(f"{request.name} does not use transformers' attention interface")
    if floor > _FAITHFUL[serving.quantized]:
        raise CannotRun(
            f"even with the oracle, {request.name} is {floor:.0%} from stock in these dtypes"
        )

    r, attention = (
        bounds.Roundoff.of(Problem([], serving.dtype), tested.capabilities.precision),
        _Attention(model, serving, tested, tested.device),
    )
    coarser = max(r.weights, r.query, r.scores) / r.output
    departure, captured_case, own, theirs = None, None, 0.0, list[int]()
    try:
        logits, theirs = model.run(attention, tokens)
        own = error(logits)
    except _Departed as departed:
        departure = departed.departure
        if departed.step and departed.step.attended:
            captured.save_placed(
                Path(request.capture), departed.step.placed.host_batch(), departed.step.output
            )
            captured_case = captured.load(Path(request.capture)).case
    return protocol.ModelRan(
        calls=dict(attention.calls),
        refused=dict(attention.refused),
        margin=attention.margin,
        departure=departure,
        captured=captured_case,
        caveats=sorted(attention.caveats),
        errors=(own, floor),
        allowed=_TIMES_THE_ORACLES * coarser * max(floor, 1e-5),
        tokens=(tokens, theirs),
        text=model.decode(tokens),
    )
