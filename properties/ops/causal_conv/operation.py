"""The convolution's two operations. They share one formula, and engines have a kernel for each."""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise, product
from typing import Any

from kvgate.core.choices import Choices
from kvgate.core.precision import Precision
from kvgate.core.verdict import Diagnosis, Failure
from kvgate.core.vocabulary import spelled
from kvgate.properties.checks.call import ResultForm
from kvgate.properties.checks.explain import Claim, first_standing
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.expected import Expected
from kvgate.properties.operation import Mistake, Operation
from kvgate.properties.property import Property
from kvgate.properties.search.steps import adapted
from kvgate.properties.spec.backend import defines

from . import inputs, mistakes, oracle
from .backend import Batch, Capabilities
from .case import DECODE, PREFILL, Case


class Convolution(Operation[Case, Batch]):
    batch_type = Batch
    changes = pools = ("conv_state",)
    always_dense = ("weight",)
    axes = {
        "x": ("tokens", "dim"),
        "weight": ("dim", "width"),
        "bias": ("dim",),
        "conv_state": ("slots", "dim", "columns"),
        "state_indices": ("sequences",),
        "query_start_loc": ("starts",),
        "has_initial_state": ("sequences",),
    }

    def build(self, case: Case) -> Batch:
        return inputs.build(case)

    def results(self, batch: Batch, capabilities: Any) -> dict[str, ResultForm]:
        tokens = oracle.row_starts(batch)[-1]
        return {"output": ResultForm(tuple(batch.x.shape), (batch.x.dtype,), tokens)}

    def expected(self, batch: Batch, precision: Precision) -> Iterator[Expected]:
        sequences = oracle.live_sequences(batch)
        yield oracle.expected_output(batch, precision, sequences)
        yield oracle.expected_states(sequences, [seq.next_state() for seq in sequences])

    def mistakes(self, batch: Batch, precision: Precision) -> Iterator[Mistake]:
        return mistakes.mistakes(batch, precision)

    def circumstance(
        self, tested: BackendUnderTest, case: Case, failure: Failure, needs: Collection[str]
    ) -> Diagnosis:
        diagnosis = super().circumstance(tested, case, failure, needs)
        if diagnosis.cause == "stray-write" and case.has_empty_rows:
            all_live = case.but(seqs=[(new, total or new) for new, total in case.seqs])
            claim = Claim("padding-written", "a padding sequence writes to a slot", all_live)
            if first_standing(tested, [claim], failure):
                return claim.diagnosis()
        return diagnosis

    def edges(self, capabilities: Capabilities) -> Iterator[dict[str, Any]]:
        """Yield each length around the width, new and resumed, and each hazard in each layout."""
        c = capabilities
        features = dict.fromkeys(c.features, True)
        for width, layout in product(c.values("width"), c.values("state_layout")):
            lengths = product(range(1, width + 2), (0, 1, width))
            seqs = [(new, new + context) for new, context in lengths]
            yield {"width": width, "state_layout": layout, "seqs": seqs, **features}
        # Padding comes first, between sequences and last. One sequence has no new token.
        padded = [(2, 0), (9, 30), (1, 0), (2, 2), (0, 5), (0, 0), (17, 17), (1, 40), (3, 0)]
        for layout, pad_slot in product(c.values("state_layout"), c.values("pad_slot")):
            for hazard in Case.HAZARDS:
                layer = {"state_layout": layout, "pad_slot": pad_slot, **features}
                yield {"seqs": padded, "hazards": [hazard], **layer}
        for dtype, numbers in product(c.values("dtype"), Case.INPUTS):
            yield {"dtype": dtype, "inputs": numbers, "seqs": padded, **features}

    def batch_from(self, fields: Mapping[str, Any]) -> Batch:
        batch = super().batch_from(fields)
        inputs.validate(batch, self.name)
        batch.state_indices = batch.state_indices.int()
        if batch.query_start_loc is not None:
            batch.query_start_loc = batch.query_start_loc.int()
        sequences = oracle.live_sequences(batch)
        output = oracle.expected_output(batch, Precision(), sequences).value
        if not output.to(batch.x.dtype).isfinite().all():
            raise ValueError("the right output is not finite, so the call cannot be judged")
        return batch

    def case_like(self, batch: Batch, simplest: Case) -> Case:
        b, starts = batch, oracle.row_starts(batch)
        seqs = [(stop - start, 0) for start, stop in pairwise(starts)]
        for seq in oracle.live_sequences(b):
            context = b.weight.shape[1] if seq.state is seq.stored else 0
            seqs[seq.number] = len(seq.x), len(seq.x) + context
        return simplest.but(
            dtype=spelled(b.x.dtype),
            seqs=seqs,
            dim=b.x.shape[1],
            width=b.weight.shape[1],
            state_layout=inputs.layout_of(b),
            pad_slot="zero" if b.pad_slot_id == 0 else "minus_one",
            bias=b.bias is not None,
            silu=b.silu,
            fp32_weights=b.weight.dtype != b.x.dtype,
        )


def _is_decode_only(c: Capabilities) -> str | None:
    return "the target declares max_query_len=1" if c.max_query_len == 1 else None


class Prefill(Convolution):
    name = PREFILL
    properties = (Property(name, 150, why_not=_is_decode_only, cheap_tokens=True),)

    def mismatch(self, backend: Any) -> str | None:
        if defines(backend, self.method) and _is_decode_only(backend.capabilities):
            return f"the target defines {self.method}, which max_query_len=1 would leave unjudged"
        return None


def _as_decode(choices: Choices, case: Case, c: Capabilities) -> Case:
    """Give each sequence one new token after its context, and make a sequence of each pad row."""
    seqs = [(1, total - new + 1 if total else 0) for new, total in case.seqs]
    return case.but(seqs=adapted(seqs + [(1, 0)] * case.padding, case, c), padding=0)


class Decode(Convolution):
    name = DECODE
    properties = (Property(name, 100, vary=_as_decode, fit=_as_decode, cheap_tokens=True),)
