"""Run one step, and hold it to what every step promises: exact writes, and nothing else changed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvgate.core.case import Case
from kvgate.core.memory import GUARDED
from kvgate.core.verdict import Failure
from kvgate.properties import bounds
from kvgate.properties.buffers import Change
from kvgate.properties.fixture import PARTS, Fixture
from kvgate.properties.inputs import Inputs, Sequence, build, power_of_two
from kvgate.properties.subject import Stopped, Subject
from kvgate.reference import fp8, layouts
from kvgate.reference.cache import bits
from kvgate.reference.layouts import Part


class Step:
    output: Tensor  # float64, on the CPU, without the padding rows
    lse: Tensor | None = None

    def __init__(self, subject: Subject, case: Case, inputs: Inputs | None = None) -> None:
        self.subject, self.case, self.capabilities = subject, case, subject.capabilities
        self.inputs = inputs or build(case)
        self.fixture = Fixture(case, self.inputs, self.capabilities.layout, subject.device)
        self.failures: list[Failure] = []
        self.roundoff = bounds.Roundoff.of(
            case.dtype, case.fp8, self.capabilities.precision, case.k_scale
        )
        mapping = self.fixture.slot_mapping
        self.live_rows = (mapping >= 0).nonzero()[:, 0]
        self._slots = mapping[self.live_rows].to(subject.device)
        self.previous: dict[Part, Tensor] = {}  # what the live rows' slots held before the write
        self.written: dict[Part, Tensor] = {}  # the codes that the backend wrote for the live rows
        self._held: dict[Part, Tensor] = {}  # those, with any wrong ones put right

    def run(self, attend: bool = True) -> "Step":
        backend, batch = self.subject.backend, self.fixture.batch
        if self.capabilities.forward_writes_cache:
            return self.run_fused(self.update_and_forward, attend)
        self._watch("update_cache", lambda: backend.update_cache(batch), writes=True, attends=False)
        if attend:
            self._watch("forward", lambda: backend.forward(batch), writes=False, attends=True)
        return self

    def update_and_forward(self) -> Any:
        self.subject.backend.update_cache(self.fixture.batch)
        return self.subject.backend.forward(self.fixture.batch)

    def run_fused(self, function: Callable[[], Any], attend: bool = True) -> "Step":
        """For a call that both writes and attends."""
        self._watch("the step", function, writes=True, attends=attend)
        return self

    def call(self, function: Callable[[], Any]) -> Any:
        GUARDED.clear()
        GUARDED.update({b.memory.data_ptr(): b.between_guards for b in self.fixture.buffers})
        try:
            return self.subject.call(self.case, function)
        except Stopped as stop:
            stop.earlier = self.failures
            raise
        finally:
            GUARDED.clear()

    def _watch(self, phase: str, function: Callable[[], Any], writes: bool, attends: bool) -> None:
        """What may change is put back afterwards, so that any difference left is a fault."""
        fixture = self.fixture
        caches = fixture.caches if writes else {}
        self.previous |= {part: cache.stored(self._slots) for part, cache in caches.items()}
        blank = fixture.tensors["output"].clone()
        for buffer in fixture.buffers:
            buffer.remember()

        returned = self.call(function)

        if attends:
            self._take(returned)
        if phase != "update_cache":
            fixture.tensors["output"].copy_(blank)
        for part, cache in caches.items():
            self.written[part] = cache.stored(self._slots).cpu()
            cache.store(self._slots, self.previous[part])
        changes = [change for buffer in fixture.buffers if (change := buffer.undo_change())]
        self.failures += [self._blame(phase, change, writes) for change in changes]
        for part, cache in caches.items():
            self._held[part] = self._judge_write(part)
            cache.store(self._slots, self._held[part].to(self.subject.device))
        if attends and writes and any(f.code.endswith("-write") for f in self.failures):
            raise Stopped(
                self.failures[-1], self.failures[:-1]
            )  # the output was fed by a bad cache

    def _take(self, returned: Any) -> None:
        like, tokens = self.fixture.tensors["output"], self.case.tokens
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        wanted = [("output", like.shape, like.dtype)]
        if "lse" in self.capabilities.features:
            wanted.append(("lse", like.shape[:2], torch.float32))
        if not len(wanted) <= len(parts) <= 2:
            message = (
                'forward must return (output, lse) if it declares "lse", and otherwise the output'
            )
            raise Stopped(Failure("bad-return", message), self.failures)
        del parts[len(wanted) :]  # an LSE that is not declared is not judged
        if parts[0] is None:
            parts[0] = like
        for x, (name, shape, dtype) in zip(parts, wanted, strict=True):
            shapes = shape, (tokens, *shape[1:])
            if not isinstance(x, Tensor) or x.dtype != dtype or x.shape not in shapes:
                got = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
                message = f"forward returned {got} as its {name}, not {dtype} {list(shape)}"
                raise Stopped(Failure("bad-return", message), self.failures)
        self.output, *rest = (x.detach()[:tokens].cpu().double() for x in parts)
        self.lse = rest[0] if rest else None

    def _blame(self, phase: str, change: Change, writes: bool) -> Failure:
        name, index, offset = change
        if index is None:
            message = f"{phase} wrote outside `{name}`, {offset:,} elements from its start"
            return Failure(
                "stray-write" if writes and "cache" in name else "out-of-bounds", message
            )
        if "cache" not in name:
            return Failure("modified-input", f"{phase} changed {name}{list(index)}")
        part: Part = "key" if name == "key_cache" else "value"
        at = dict(zip(layouts.AXES[self.capabilities.layout][part], index, strict=True))
        slot = at.get("S", 0) * self.fixture.caches[part].cells.shape[2] + at["s"]
        where = f"page {at['p']:,}, offset {slot}, head {at['h']} of {name}"
        if writes:
            return Failure(
                "stray-write", f"{phase} changed {where}, which slot_mapping does not name"
            )
        return Failure("modified-input", f"forward changed {where} without forward_writes_cache")

    def _judge_write(self, part: Part) -> Tensor:
        rows, got = self.fixture.new[part][self.live_rows], self.written[part]
        scale = self.fixture.scales[part]
        wanted, right = fp8.quantize(rows, got.dtype, scale), exact_codes(got, rows, scale)
        if not right.all():
            row, head, channel = at = tuple((~right).nonzero()[0].tolist())
            page, offset = divmod(int(self._slots[row]), self.case.page_size)
            source = (
                f"{part}[{int(self.live_rows[row])}, {head}, {channel}] = {float(rows[at]):.6g}"
            )
            if self.case.fp8:
                source += f" at scale {scale:.6g}"
            stored = f"{float(wanted.double()[at]):.6g}, not {float(got.double()[at]):.6g}"
            message = f"{source} should leave page {page:,}, offset {offset} holding {stored}"
            self.failures.append(Failure("wrong-write", message))
        return torch.where(right, bits(got), bits(wanted)).view(got.dtype)

    @cached_property
    def stored(self) -> list[Sequence]:
        """Each sequence as attention must see it: in float64, through the cache's rounding."""
        case, fixture = self.case, self.fixture
        dtype, result = getattr(torch, case.cache_dtype), []
        held = {
            part: torch.zeros_like(fixture.new[part], dtype=torch.float64) for part in self._held
        }
        for part, codes in self._held.items():
            held[part][self.live_rows] = fp8.dequantize(codes, fixture.scales[part])
        for seq, sequence in enumerate(self.inputs.sequences):
            context, first, tensors = case.context(seq), fixture.first_rows[seq], []
            for part in PARTS:
                rows, scale = getattr(sequence, part), fixture.scales[part]
                meaning = fp8.dequantize(fp8.quantize(rows, dtype, scale), scale)
                if self.capabilities.reads_new_kv:
                    meaning[context:] = rows[context:]
                elif case.fp8:  # at a tie, whichever neighbour the backend chose
                    meaning[context:] = held[part][first : first + len(rows) - context]
                tensors.append(meaning)
            result.append(Sequence(sequence.query, *tensors))
        return result

    @cached_property
    def expected(self) -> bounds.Expected:
        options = self.inputs.options
        return bounds.concatenate(
            [bounds.expect(*s, options, self.roundoff) for s in self.stored if len(s.query)]
        )


def exact_codes(got: Tensor, rows: Tensor, scale: float) -> Tensor:
    """Which codes are right. x * (1 / scale) may round to the other side of a tie, unless exact."""
    slack = (0.0,) if scale == power_of_two(scale) else (0.0, -(2.0**-21), 2.0**-21)
    matches = [bits(got) == bits(fp8.quantize(rows, got.dtype, scale * (1 + x))) for x in slack]
    return torch.stack(matches).any(0)
