"""The attention function of `kvgate model`, which serves and judges each call of the model."""

import dataclasses
from collections import Counter
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from kvgate.adapters.oracle import Reference
from kvgate.core.errors import CannotRun
from kvgate.models.inference import Departure
from kvgate.models.inference.calls import ModelCall
from kvgate.models.inference.pretrained import Pretrained
from kvgate.models.inference.requests import Others, Site, rows_of
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.model_layer import Layer
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.diagnosis import residual
from kvgate.properties.ops.attention.inputs.generated import Numbers
from kvgate.properties.ops.attention.model_config import in_words

_SHORT, _PROMPT, _LONG = range(3)  # the requests' numbers, in the order of a batch


class Departed(Exception):
    """A call of the target failed."""

    def __init__(self, departure: Departure, step: Step | None = None) -> None:
        self.departure, self.step = departure, step


class Attention:
    """An attention function for transformers. Without `others`, the oracle serves every call."""

    def __init__(
        self, model: Pretrained, serving: Case, tested: BackendUnderTest, others: Others | None
    ) -> None:
        self._model, self._serving, self._tested, self._others = model, serving, tested, others
        self._oracle = _oracle_sharing_the_cache_of(tested)
        self._names = {module: name for name, module in model.module.named_modules()}
        self._repeats = Counter[tuple[Any, int]]()
        self._layers: dict[Site, Layer] = {}
        self._so_far: dict[Site, Numbers] = {}  # the prompt's keys and values
        self._encoders: set[str] = set()  # the kinds of encoder layer that have had a call
        self.calls: list[ModelCall] = []
        self.margin = 0.0

    @property
    def modules(self) -> set[Any]:
        """The attention modules that have made a call."""
        return {site.module for site in self._layers}

    def __call__(self, module: Any, *given: Any, **more: Any) -> tuple[Tensor, None]:
        name, now = self._names[module], (module, self._model.step)
        if given[3] is not None or more.get("position_bias") is not None:
            raise CannotRun(f"{name} takes a mask or a bias of its own, which a batch cannot hold")
        site, rows = Site(module, self._repeats[now]), rows_of(*given[:3])
        self._repeats[now] += 1
        case = self._layer_of(module, rows, more)
        requests = self._batch(site, case, rows)
        if site not in self._layers:
            self._layers[site] = self._pool_for(requests)
        case = case.but(
            seqs=[(len(each.query), len(each.key)) for each in requests.values()],
            cached=case.attn_type == "encoder_decoder" and self._layers[site].written,
        )
        if problem := case.contradiction():
            raise CannotRun(f"{name}: {problem}")
        step = self._serve(site, case, requests, more.get("s_aux"))
        first = sum(len(each.query) for number, each in requests.items() if number < _PROMPT)
        return step.returned[first : first + len(rows.query)].float()[None], None

    def _batch(self, site: Site, layer: Case, rows: Numbers) -> dict[int, Numbers]:
        """Return the requests of this call, by their numbers."""
        if layer.causal:
            rows = self._so_far[site] = _appended(self._so_far.get(site), rows)
        if self._others is None:
            return {_PROMPT: rows}
        if layer.paged:
            short, long = (each.at(site, self._model.step, layer.causal) for each in self._others)
        else:
            short, long = (each.whole(site) for each in self._others)
            # An encoder's cost is quadratic, so long requests join only each kind's first layer.
            if in_words(layer) in self._encoders:
                short, long = short if len(short.key) < len(rows.key) else None, None
            self._encoders.add(in_words(layer))
        batch = {_SHORT: short, _PROMPT: rows, _LONG: long}
        return {number: each for number, each in batch.items() if each is not None}

    def _pool_for(self, requests: dict[int, Numbers]) -> Layer:
        growth = max(self._model.tokens, self._others.short.length if self._others else 0)
        keys = (len(requests[n].key) + growth if n in requests else 0 for n in range(_LONG + 1))
        return Layer(list(keys), self._serving.page_size, seed=len(self._layers))

    def _serve(
        self, site: Site, case: Case, requests: dict[int, Numbers], sinks: Tensor | None
    ) -> Step:
        name, layer = self._names[site.module], self._layers[site]
        reason = self._tested.refusal(case) if self._others else "the oracle's own run"
        if reason:
            self.calls.append(ModelCall(name, case, "refused", reason))
            return layer.step(self._oracle, case, requests, sinks)
        lengths = ", ".join(f"{queries} on {keys:,}" for queries, keys in case.seqs)
        where = f"{name}, with queries on keys: {lengths}"
        try:
            step = layer.step(self._tested, case, requests, sinks)
        except Stopped as stop:
            self.calls.append(ModelCall(name, case, "judged"))
            raise Departed(Departure(where, case, stop.failure)) from None
        except Inconclusive as error:  # there is no output to go on with
            raise CannotRun(f"{where}: {error}") from None
        judged = step.judge()
        if judged.doubt and not judged.failures:
            self.calls.append(ModelCall(name, case, "inconclusive", judged.doubt.reason))
            return step
        self.calls.append(ModelCall(name, case, "judged"))
        if judged.failures:
            failure = judged.failures[0]
            token = residual.from_step(step, failure.row).lines if failure.row else ()
            message = "\n".join([failure.message, *token])
            raise Departed(Departure(where, case, replace(failure, message=message)), step)
        self.margin = max([self.margin, *judged.margins.values()])
        return step

    def _layer_of(self, module: Any, rows: Numbers, more: dict[str, Any]) -> Case:
        """Return the case that describes a call, without its lengths."""
        name, (query, key, value) = self._names[module], rows
        if "encoder_attn" in name or "cross" in name.lower():
            attn_type = "encoder_decoder"
        elif getattr(module, "is_causal", False):
            attn_type = "decoder"
        else:
            attn_type = "encoder" if self._model.kind == "speech" else "encoder_only"
        case = self._serving.but(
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
            hazards=("shuffled_pages",),
        )
        return case if case.paged else case.but(kv_dtype="auto", hazards=())


def _appended(earlier: Numbers | None, rows: Numbers) -> Numbers:
    """Return a call's queries with every key so far. The model's own cache may drop old keys."""
    if earlier is None:
        return rows
    new = len(rows.query)
    key = torch.cat([earlier.key, rows.key[-new:]])
    value = torch.cat([earlier.value, rows.value[-new:]])
    return Numbers(rows.query, key, value)


def _oracle_sharing_the_cache_of(tested: BackendUnderTest) -> BackendUnderTest:
    """Return an oracle with the target's cache layout, to serve the calls that it refuses."""
    oracle, theirs = Reference(), tested.capabilities
    oracle.capabilities = dataclasses.replace(
        oracle.capabilities,
        layout=theirs.layout,
        packed_kv=theirs.packed_kv,
        reserves_page_zero=theirs.reserves_page_zero,
    )
    return BackendUnderTest(oracle, oracle.capabilities, tested.device)
