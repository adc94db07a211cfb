"""What attention shares with the operations that engines run on its cache or on its outputs.

A backend declares all of these in one `Capabilities`, and their cases extend attention's `Case`.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure, Picture, Verdict
from kvgate.properties.checks.explain import Claim
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.formats.row_formats import format_from
from kvgate.properties.operation import Call, Operation
from kvgate.properties.spec.case import CapturedCall
from kvgate.properties.tensor_files import checked_batch
from kvgate.reference import layouts

from . import reproducer
from .batch import Batch
from .case import Case
from .checks.effects import effective_hazards
from .checks.step import Step
from .diagnosis.circumstances import circumstance_of
from .diagnosis.evidence import evaluate_with_evidence
from .diagnosis.explain import explain
from .diagnosis.picture import picture
from .features import FEATURES
from .strategies.paged import PagedDrawing

C = TypeVar("C", bound=Case)
B = TypeVar("B")
P = TypeVar("P", bound=Batch)


def why_no_cache(c: Any) -> str | None:
    """Return the reason why a property that needs a cache does not apply, or None if it does."""
    return "the target has no cache" if set(c.attn_types) <= set(vocabulary.UNCACHED) else None


def is_paged(layer: Case) -> bool:
    return layer.paged


class PagedOperation(Operation[C, B]):
    drawing = PagedDrawing()
    is_a_feature = True
    attends: ClassVar[bool] = False  # The operation is the attention step, and does not follow it.

    def verdict(self, tested: BackendUnderTest, case: C) -> Verdict:
        return evaluate_with_evidence(tested, case)

    def claims(self, case: C, failure: Failure, needs: Collection[str]) -> Iterable[Claim]:
        """Yield the causes that only this operation's failures can have."""
        return ()

    def circumstance(
        self, tested: BackendUnderTest, case: C, failure: Failure, needs: Collection[str]
    ) -> Diagnosis:
        if isinstance(case, CapturedCall):  # It has none of the settings of a step.
            return super().circumstance(tested, case, failure, needs)
        return circumstance_of(tested, case, failure, needs, self.claims(case, failure, needs))

    def explain(
        self,
        tested: BackendUnderTest,
        case: C,
        failure: Failure,
        similar: list[C],
        needs: Collection[str],
    ) -> Diagnosis:
        """Blame a wrong output or cache write on the attention step that precedes the operation."""
        in_the_step = self.attends or SYMPTOMS[failure.code] in ("output", "lse", "bits", "write")
        if isinstance(case, CapturedCall) or not in_the_step:
            return super().explain(tested, case, failure, similar, needs)
        circumstance = self.circumstance(tested, case, failure, needs)
        return explain(tested, case, failure, list(similar), needs, circumstance)

    def picture(self, tested: BackendUnderTest, case: C, failure: Failure) -> Picture | None:
        return picture(tested, case, failure)

    def script(
        self, tested: BackendUnderTest, case: C, failure: Failure, target: Any
    ) -> str | None:
        return reproducer.script(tested, target, case, failure)


class CacheOperation(PagedOperation[C, P]):
    """An operation whose batch is that of an attention step, with some fields of its own."""

    batch_type: ClassVar[Any] = Batch
    follows_the_write: ClassVar[bool] = True  # The backend's `update_cache` is called first.
    needed: ClassVar[Collection[str]] = ()  # the fields that a user's own call must give

    def own_fields(self, step: Step, case: C) -> dict[str, Any]:
        return {}

    def call_for(self, tested: BackendUnderTest, case: C) -> Call:
        step = Step(tested, case)
        if self.follows_the_write:
            step.run(attend=False)
        return self.call_on(step, self.own_fields(step, case))

    def call_on(self, step: Step, own_fields: Mapping[str, Any]) -> Call:
        fields = vars(step.placed.host) | dict(own_fields)
        for name, x in own_fields.items():
            if isinstance(x, Tensor):
                fields[name] = step.placed.add(name, x, 7.0 if x.is_floating_point() else 0)
        return Call(step, self.batch_type(**fields))

    def effective_hazards(self, case: C, capabilities: Any) -> tuple[str, ...]:
        return effective_hazards(case, capabilities)

    def changed_in(self, batch: P) -> list[str]:
        """Leave out scales that are not per token, and a latent cache's view of its keys."""
        kept = ["value_cache"] if batch.latent else []
        kept += ["k_scale", "v_scale"] if batch.k_scale.ndim < 3 else []
        return [name for name in self.changes if name not in kept]

    def case_like(self, batch: P, simplest: C) -> C:
        def channels(cache: Tensor, part: layouts.Part) -> int:
            return layouts.canonical(cache, batch.layout or "nhd", part).shape[4:].numel()

        case, keys, values = super().case_like(batch, simplest), batch.key_cache, batch.value_cache
        if batch.row_format:
            return case
        head_size = channels(keys, "key")
        value_size = head_size if values is None else channels(values, "value")
        return case.but(
            kv_dtype=vocabulary.spelled(keys.dtype) if keys.element_size() == 1 else "auto",
            head_size=head_size,
            value_size=None if value_size == head_size else value_size,
        )

    def batch_from(self, fields: Mapping[str, Any]) -> P:
        """Accept the step's other tensors too, so that a replay can be given them."""
        options = {field for feature in FEATURES.values() for field in feature.options.values()}
        defaults = {each.name: each.default for each in dataclasses.fields(self.batch_type)}
        given = {name: x for name, x in fields.items() if x is not None}
        for name in sorted(options.intersection(given)):
            if isinstance(given[name], Tensor) or given[name] != defaults[name]:
                raise TypeError(f"{name} has no effect on the operation {self.name}")
        needed = [x for x in self.needed if not (given.get("latent") and x.startswith("value"))]
        if missing := [name for name in needed if name not in given]:
            raise TypeError(f"the operation {self.name} needs {', '.join(missing)}")
        blank = {name: None for name, x in defaults.items() if x is dataclasses.MISSING}
        usual = {"attn_type": "decoder", "layout": "nhd", "k_scale": 1.0, "v_scale": 1.0}
        b = checked_batch(self.batch_type, blank | usual | given, self.axes)
        if b.layout not in vocabulary.LAYOUTS:
            raise ValueError(unknown("layout", b.layout, vocabulary.LAYOUTS))
        b.row_format = b.row_format and format_from(b.row_format)
        if b.key_cache.dtype == torch.uint8 and not b.row_format:
            raise ValueError("key_cache is uint8: view it as its fp8 format, or give row_format")
        b.page_size = layouts.canonical(b.key_cache, b.layout, "key").shape[1:3].numel()
        if b.seq_lens is not None and b.query_start_loc is not None:
            b.num_actual_tokens, b.max_seq_len = int(b.query_start_loc[-1]), int(b.seq_lens.max())
            b.max_query_len = int(b.query_start_loc.diff().max())
        return b
