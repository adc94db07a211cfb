"""Set the device up inside a worker, load the target, and time the target's code."""

import dataclasses
import importlib.util
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch

from kvgate import interpreter
from kvgate.adapters import registry
from kvgate.adapters.loading import load
from kvgate.core import posing
from kvgate.core.errors import CannotRun, located, users_line
from kvgate.core.gpus import GPUS
from kvgate.core.launches import note_launch, take_trace
from kvgate.core.verdict import Verdict
from kvgate.models.drawing import with_model
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.spec.backend import BaseBackend
from kvgate.properties.spec.case import MAX_SEQS, BaseCase
from kvgate.runner.workers import garbage, protocol
from kvgate.runner.workers.answers import answer, judged
from kvgate.runner.workers.pool import check_device_name
from kvgate.runner.workers.sources import Imports
from kvgate.runner.workers.tampering import Watch

# On a CPU, a slow kernel must not be taken for a hung one. A large case gets a few timeouts, and
# the clock restarts whenever an interpreted program ends, up to `_MOST_RESTARTS` timeouts in all.
_EFFORT_PER_TIMEOUT, _MOST_TIMEOUTS, _MOST_RESTARTS = 50, 5, 30
_CROWDED_SHARE = 8  # A step of very many sequences gets only an eighth of the timeout.
_QUICK_EFFORT = 120  # Even the interpreter finishes a step of this effort in time.


class Server:
    def __init__(self, device: str, index: int, send: Callable[[protocol.Event], None]) -> None:
        self._wanted, self._index, self._send = device, index, send
        self._device = ""
        self._backends: dict[tuple[str, str | None], BaseBackend] = {}
        self._failure: CannotRun | None = None
        self._may_be_slow = self._in_target = self._listens_to_jax = False
        self._allowance = self._started = self._restarted = self._compiling = 0.0

    def loads_slowly(self, target: protocol.Target) -> bool:
        """On a CPU, load the target and return whether later servers should fork from this one."""
        if self._device != "cpu" or self._backends or self._failure:
            return False
        try:
            return self._tested(target).backend.slow_to_load
        except CannotRun as error:
            self._failure = error  # An import that failed halfway cannot be tried again.
            return False

    def answer(self, request: protocol.Request) -> protocol.Event:
        try:
            if not self._device:
                self.start(self._wanted)
            if self._failure:
                raise self._failure
            tested, source = self._tested(request.target), request.target.source
            if isinstance(request, protocol.RunCase):
                return self._run(tested, request)
            reply = answer(tested, request)
            if isinstance(reply, protocol.Description | protocol.ModelRan | protocol.Compiled):
                return msgspec.structs.replace(reply, loaded=self._imports.of(source))
            return reply
        except CannotRun as error:
            return protocol.Unable(str(error))
        except Exception as error:
            if users_line(error):  # For example, a predicate in the capabilities raised.
                return protocol.Unable(f"the target raised {located(error)}")
            return protocol.Unable(f"an error outside the kernel:\n{traceback.format_exc()}")

    def start(self, wanted: str) -> None:
        self._device = self._set_up(wanted)
        self._imports, self._modules = Imports(), 0
        self._watch = Watch()

    def _set_up(self, wanted: str) -> str:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        if wanted in GPUS:
            from kvgate.runner.workers.compiling import stand_in

            stand_in(wanted)
            self._stop_clock_while_compiling()
            return "cpu"
        device = choose_device(wanted, self._index)
        if device == "cpu":
            # Fills torch.empty with NaN, so that reading unwritten scratch memory fails every time.
            torch.set_deterministic_debug_mode("warn")
            garbage.install()
        if importlib.util.find_spec("triton") is None:
            return device
        if device == "cpu":
            interpreter.enable_if_installed()
            if interpreter.is_enabled():
                from kvgate.interpreter.launch import after_program

                after_program.append(self._restart_clock)
        else:
            os.environ.pop("TRITON_INTERPRET", None)
            self._stop_clock_while_compiling()
            _note_compiled_launches()
        return device

    def _stop_clock_while_compiling(self) -> None:
        """Wrap Triton's compiler. Triton's own hooks would raise on a NumPy constant."""
        from triton import JITFunction

        compile_kernel = JITFunction._do_compile

        def off_the_clock(*args: Any, **kwargs: Any) -> Any:
            start = time.monotonic()
            self._send(protocol.Clock(None))
            try:
                return compile_kernel(*args, **kwargs)
            finally:
                self._compiling += time.monotonic() - start
                self._send(protocol.Clock(self._allowance))

        JITFunction._do_compile = off_the_clock

    def _tested(self, target: protocol.Target) -> BackendUnderTest:
        key = target.name, target.source
        if key not in self._backends:
            self._pose(target)
            self._backends[key] = load(*key)
        capabilities = with_model(self._backends[key].capabilities, target.model)
        if target.strict:
            capabilities = dataclasses.replace(capabilities, assumes=())
        if target.widened:
            capabilities = capabilities.widened()
        return BackendUnderTest(
            self._backends[key],
            capabilities,
            self._device,
            partial(self._clock, target.timeout),
            target.widened,
            waived=target.waived,
        )

    def _pose(self, target: protocol.Target) -> None:
        """Before a target is loaded, tell it which GPU it has, if --arch names one."""
        if target.arch and self._device != "cpu":
            raise CannotRun(
                f"--arch poses a GPU on a CPU, and this run is on {self._device}: add --device cpu"
            )
        if target.arch and (reason := registry.why_not_posed(target.name, target.arch)):
            raise CannotRun(f"--arch {target.arch} does not apply to {target.name}: {reason}")
        arch = self._wanted if self._wanted in GPUS else target.arch
        posing.ASKED.set(arch)
        if arch and not registry.is_built_in(target.name):
            posing.pose_for_launchers(arch)

    @contextmanager
    def _clock(self, timeout: float, case: BaseCase) -> Iterator[None]:
        size = min(_MOST_TIMEOUTS, max(1, case.effort / _EFFORT_PER_TIMEOUT))
        self._allowance = timeout * (size if self._device == "cpu" else 1)
        is_large = case.effort > _QUICK_EFFORT or case.sequence_count > len(case.seqs)
        self._may_be_slow = self._device == "cpu" and case.at_serving_size and is_large
        if self._may_be_slow:
            crowded = case.sequence_count > MAX_SEQS  # A loop in Python would never finish.
            self._allowance = timeout / (_CROWDED_SHARE if crowded else 1)
        self._started = self._restarted = time.monotonic()
        self._send(protocol.Clock(self._allowance, may_be_slow=self._may_be_slow))
        self._in_target = True
        try:
            yield
        finally:
            self._in_target = False
            self._send(protocol.Clock(None, in_target=False))

    def _stop_clock_while_xla_compiles(self) -> None:
        """Restart the clock after each compilation. `Process` notices a long one on the stack."""
        import jax

        def compiled(event: str, seconds: float, **_: object) -> None:
            if self._in_target and "/compile/" in event:
                self._restart_clock()

        jax.monitoring.register_event_duration_secs_listener(compiled)
        self._listens_to_jax = True

    def _restart_clock(self) -> None:
        now = time.monotonic()
        due = now - self._restarted > self._allowance / 4
        if due and not self._may_be_slow and now - self._started < _MOST_RESTARTS * self._allowance:
            self._restarted = now
            self._send(protocol.Clock(self._allowance))

    def _run(self, tested: BackendUnderTest, request: protocol.RunCase) -> protocol.Judged:
        case, self._compiling = request.case, 0.0
        uses_jax = tested.capabilities.arrays == "jax" or "jax" in sys.modules
        if uses_jax and not self._listens_to_jax:
            self._stop_clock_while_xla_compiles()
        take_trace()
        verdict = judged(tested, request.target, case)
        if verdict.status != "refused" and (failure := self._watch.tampering()):
            verdict = Verdict("failed", (failure,))
        caveats, arch = verdict.caveats, request.target.arch
        if arch and posing.was_told(arch):
            caveats = (*caveats, posing.note(arch))
        verdict = msgspec.structs.replace(
            verdict, trace=take_trace(verdict.trace.comparisons), caveats=caveats
        )
        broken = verdict.status == "failed" and not self._device_works()
        # A target may import its kernels only when it is called.
        loaded = []
        if len(sys.modules) != self._modules:
            loaded, self._modules = self._imports.of(request.target.source), len(sys.modules)
        return protocol.Judged(verdict, broken, self._compiling, loaded=loaded)

    def _device_works(self) -> bool:
        try:
            return self._device == "cpu" or torch.ones(1, device=self._device).item() == 1
        except RuntimeError:
            return False


def _note_compiled_launches() -> None:
    """Record each launch. Triton asks a kernel for its metadata if any launch hook is set."""
    from triton import knobs
    from triton.compiler import CompiledKernel

    metadata = CompiledKernel.launch_metadata

    def noting(kernel: Any, *args: Any) -> Any:
        note_launch(kernel.name, getattr(kernel.src, "constants", {}).values())
        return metadata(kernel, *args)

    CompiledKernel.launch_metadata = noting
    knobs.runtime.launch_enter_hook.add(lambda launch: None)


def choose_device(wanted: str, worker: int | None = 0) -> str:
    """Return a worker's device. Workers take the GPUs in turn, and None takes the current GPU."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return "cpu"
    check_device_name(wanted)
    if worker is None:
        worker = torch.cuda.current_device() if torch.cuda.is_available() else 0
    index = int(wanted.partition(":")[2] or worker % max(1, torch.cuda.device_count()))
    if index >= torch.cuda.device_count():
        raise CannotRun(f"--device {wanted}: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return f"cuda:{index}"
