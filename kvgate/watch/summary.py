"""Gather what is seen in all of a server's workers into one result."""

import shlex
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from kvgate.core.errors import CannotRun
from kvgate.core.plural import count
from kvgate.core.verdict import Verdict
from kvgate.properties.ops.attention.inputs import capture_file
from kvgate.properties.ops.attention.model_config import named_modules
from kvgate.properties.spec.case import BaseCase
from kvgate.runner import captures
from kvgate.runner.result import WATCH, Finding, Result, Section
from kvgate.runner.run import Progress
from kvgate.watch.in_server.layers import number_of
from kvgate.watch.inspector import Observation
from kvgate.watch.messages import Greeting, Orders, Step
from kvgate.watch.sample import NO_ROOM_FOR_KEYS

_WITHOUT_TENSORS = BaseCase(property="accuracy", capture="")
_PREFIX_HIT = "a prefix hit"


class Summary:
    """Each worker's thread may call any method."""

    def __init__(self, orders: Orders, out: Path, progress: Progress) -> None:
        self._orders, self._out, self._progress = orders, out, progress
        self.result = Result(target="the server", profile=WATCH)
        self._lock, self._began = threading.Lock(), time.monotonic()
        self._workers: list[Greeting] = []  # A worker is known by its index here.
        self._steps, self._recorded = Counter[int](), Counter[int]()  # by worker
        self._judged = Counter[tuple[int, str]]()  # by worker and layer
        self._findings: dict[str, Finding] = {}  # the first of each code
        self._failing = defaultdict[str, set[str]](set)  # the layers in which each code was seen

    def add_worker(self, worker: Greeting) -> int:
        with self._lock:
            self._workers.append(worker)
            self.result.target, self.result.device = f"the server of {worker.model}", worker.device
            self.result.versions = {"vllm": worker.version}
            layers = _named([layer.name for layer in worker.layers])
            self._progress.stage(f"kvgate: watching worker {worker.rank}, in {layers}")
            if len(self._workers) == worker.workers:
                for problem in self._unknown_layers():
                    self._progress.stage(f"kvgate: {problem}")
            return len(self._workers) - 1

    def add_step(self, worker: int, step: Step) -> None:
        with self._lock:
            self._steps[worker] = step.number
            self._recorded[worker] += 1

    def add(self, worker: int, step: Step, seen: Observation) -> None:
        with self._lock:
            is_judged = seen.sample is not None and seen.verdict.status != "inconclusive"
            case = seen.sample.case if seen.sample and is_judged else _WITHOUT_TENSORS
            self.result.record(case, _with_events(step, seen))
            self._judged[worker, seen.layer] += is_judged
            if not seen.verdict.failures:
                return
            code = seen.verdict.failures[0].code
            self._failing[code].add(seen.layer)
            if code in self._findings:
                self._findings[code].occurrences += 1
                return
            self._findings[code] = self._finding(self._workers[worker], step, seen)
            self.result.findings.append(self._findings[code])
            self._progress.found(self.result)

    def _finding(self, worker: Greeting, step: Step, seen: Observation) -> Finding:
        place = f"step {step.number:,}, {seen.layer}, request {seen.chunk.name}"
        if worker.workers > 1:
            place = f"worker {worker.rank}, {place}"
        failure = replace(seen.verdict.failures[0], location=place)
        sizes = f"{count(len(seen.chunk.rows), 'query')} on {count(seen.chunk.end, 'key')}"
        remark = f"the request had {sizes}, in a step of {count(len(step.requests), 'request')}"
        if step.is_graph:
            remark += " that replayed a CUDA graph"
        finding = Finding(_WITHOUT_TENSORS, failure, seen.diagnosis, remarks=[remark])
        if seen.sample is None:
            return finding
        when = time.strftime("%Y%m%d-%H%M%S")
        name = f"{when}-worker-{worker.rank}-step-{step.number}-{Path(seen.layer).name}"
        path = self._out / "captures" / f"{name}{captures.SUFFIX}"
        try:
            capture_file.save(path, seen.sample.call, label=place)
        except CannotRun as error:
            finding.remarks.append(f"the step was not captured: {error}")
            return finding
        remark = f"the step is captured in {path}"
        with suppress(CannotRun):  # A capture that is too large, or has NaN, cannot be replayed.
            finding.case = captures.load(path)
            if failure.code != "wrong-address":  # The kernel has no part in that.
                target = f"vllm/{seen.sample.layer.backend}"
                remark = shlex.join(["kvgate", "replay", target, str(path)])
        finding.remarks.append(remark)
        return finding

    def finish(self, errors: list[str]) -> Result:
        """Say what was watched, and what was not. `errors` are the reasons of workers that quit."""
        result = self.result
        result.seconds = round(time.monotonic() - self._began, 1)
        result.unchecked += dict.fromkeys(errors)
        if not self._workers:
            result.leave_unchecked("no worker of vLLM started")
            return result
        for number, worker in enumerate(self._workers):
            for reason, names in worker.left_out.items():
                result.left_out.append(f"{_named(names)}, since {reason}")
            self._note_unjudged(number, worker)
        self._note_unwatched()
        if _PREFIX_HIT not in result.coverage.get("events", ()):
            result.caveats.append("no request that was judged had a prefix hit")
        for code, finding in self._findings.items():
            layers = _named(sorted(self._failing[code]))
            finding.remarks.insert(0, f"this code was seen in {layers}")
        result.left_out = list(dict.fromkeys(result.left_out))
        rows = [self._row(number, worker) for number, worker in enumerate(self._workers)]
        headings = ["worker", "steps", "recorded", "samples judged", "layers"]
        result.sections.append(Section("Watched", headings, rows))
        return result

    def _note_unjudged(self, number: int, worker: Greeting) -> None:
        """Every chosen layer must have been judged at least once."""
        if not worker.tracked:
            why = "; ".join(worker.left_out) or "it has none"
            self.result.leave_unchecked(f"no layer of worker {worker.rank} can be judged: {why}")
        elif not self._steps[number]:
            self.result.leave_unchecked(f"worker {worker.rank} served no request")
        elif names := [x.name for x in worker.layers if not self._judged[number, x.name]]:
            self.result.leave_unchecked(f"worker {worker.rank} judged nothing in {_named(names)}")

    def _note_unwatched(self) -> None:
        result, workers = self.result, self._workers
        watched = {layer.name for worker in workers for layer in worker.layers}
        result.unchecked[:0] = self._unknown_layers()
        if others := [name for name in self._tracked() if name not in watched]:
            result.left_out.append(f"{_named(others)}, except for NaN")
        if self._orders.budget is not None:
            result.left_out.append(
                "the steps and the queries that were not sampled (see --everything)"
            )
        elif NO_ROOM_FOR_KEYS in result.inconclusive:
            result.leave_unchecked(NO_ROOM_FOR_KEYS)
        elif unjudged := sum(result.inconclusive.values()):
            result.left_out.append(count(unjudged, "inconclusive sample"))
        if (absent := workers[0].workers - len(workers)) > 0:
            result.left_out.append(f"{count(absent, 'worker')} that never reported to this host")

    def _tracked(self) -> list[str]:
        return list(dict.fromkeys(name for worker in self._workers for name in worker.tracked))

    def _unknown_layers(self) -> list[str]:
        unknown = sorted({*self._orders.layers} - {*map(number_of, self._tracked())})
        known = _named(self._tracked())
        return [f"--layer {x} is not among those that can be judged: {known}" for x in unknown]

    def _row(self, number: int, worker: Greeting) -> list[str]:
        judged = sum(self._judged[number, layer.name] for layer in worker.layers)
        numbers = worker.rank, self._steps[number], self._recorded[number], judged
        backends = ", ".join(sorted({layer.backend for layer in worker.layers}))
        layers = _named([layer.name for layer in worker.layers])
        return [*(f"{x:,}" for x in numbers), f"{layers} on {backends}" if backends else layers]


def _with_events(step: Step, seen: Observation) -> Verdict:
    chunk = seen.chunk
    events = {
        "one query": len(chunk.rows) == 1,
        "several queries": len(chunk.rows) > 1,
        _PREFIX_HIT: bool(chunk.request and chunk.request.cached),
        "a CUDA graph": step.is_graph,
    }
    return replace(seen.verdict, events=tuple(name for name, did in events.items() if did))


def _named(layers: list[str]) -> str:
    return named_modules(layers) or "no layer"
