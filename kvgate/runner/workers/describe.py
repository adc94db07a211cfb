"""Describe a loaded target in plain values, which its worker can send to the run."""

import platform
import sys

import torch

from kvgate.core.errors import CannotRun
from kvgate.core.vocabulary import in_order
from kvgate.models.drawing import layers_left_out
from kvgate.properties import operations, registry
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.search.required import never_judged, unsampled
from kvgate.properties.spec.backend import reasons_against
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers import protocol

_VERSIONED = ("kvgate", "torch", "triton", "numpy", "jax", "openvino")
_BYTES_PER_WORKER = 2 * 2**30  # GPU memory for one worker's CUDA context and its cases


def describe(tested: BackendUnderTest, model: tuple[BaseCase, ...]) -> protocol.Description:
    c, gpu = tested.capabilities, tested.device != "cpu"
    if problem := operations.mismatch(tested.backend):
        raise CannotRun(problem)
    reasons = {name: operations.why_not(tested.backend, name) for name in registry.case_types()}
    applicable = {x: operations.property_named(x) for x, reason in reasons.items() if not reason}
    if not applicable:
        methods = ", ".join(each.method for each in operations.declarable_in(c))
        raise CannotRun(f"the target defines no method that the gate could judge: {methods}")
    if problem := never_judged(c, tuple(applicable)):
        raise CannotRun(problem)
    room = torch.cuda.mem_get_info()[1] * torch.cuda.device_count() if gpu else 0
    modules = [sys.modules[name] for name in _VERSIONED if sys.modules.get(name)]
    versions = {module.__name__: str(module.__version__) for module in modules}
    caveats = [*tested.backend.notes, *([] if model else unsampled(c))]
    if impossible := [name for name in c.CASE.HAZARDS if c.rules_out(name)]:
        caveats.append(f"not tested, since its arrays have no strides: {', '.join(impossible)}")
    return protocol.Description(
        device=torch.cuda.get_device_name() if gpu else "cpu",
        gpu=gpu,
        compiles_each_shape=c.compiles_each_shape,
        room_for_workers=room // _BYTES_PER_WORKER if gpu else None,
        versions=versions | {"python": platform.python_version()},
        assumes=in_order(c.ASSUMPTIONS, c.assumes),
        skipped={name: reason for name, reason in reasons.items() if reason},
        main=operations.must_cover_each_value(applicable),
        large=[name for name, recipe in applicable.items() if recipe.large],
        steered=[name for name, recipe in applicable.items() if recipe.steered],
        followed=[name for name, recipe in applicable.items() if recipe.starts],
        swept=[name for name, recipe in applicable.items() if recipe.swept],
        simplest=c.simplest(),
        caveats=caveats,
        stand_ins=list(tested.backend.stand_ins),
        left_out=layers_left_out(c, model),
        declared=c.in_words(),
    )


def survey(tested: BackendUnderTest, case: BaseCase | None) -> protocol.Surveyed:
    c, backend = tested.capabilities, tested.backend
    reasons = []
    if case:
        reason = operations.why_not(backend, case.property)
        reasons = [reason] if reason else reasons_against(backend, case)

    def refuses(probe: BaseCase) -> bool:
        try:
            return bool(backend.unsupported(probe))
        except Exception:  # A backend need not expect a case that it has not declared.
            return False

    has_first_method = not operations.why_not(backend, next(iter(c.CASE.PROPERTIES)))
    probes = operations.drawing_for(c).probes(c, refuses) if has_first_method else {}
    declared = c.in_words()
    features = dict.fromkeys(c.declarable_features(), "-")
    features |= {x: "always" if x in c.requires else "yes" for x in declared.pop("features") or ()}
    settings = {name: "any" if x is None else " ".join(x) for name, x in declared.items()}
    return protocol.Surveyed(settings | features, reasons, probes)
