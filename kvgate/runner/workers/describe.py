"""A loaded target, in words and plain values that can leave its worker."""

import platform
import sys

import torch

from kvgate.core import vocabulary
from kvgate.core.errors import CannotRun
from kvgate.core.sizes import Sizes, allows
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention import sizes
from kvgate.properties.ops.attention.backend import mismatch, why_not
from kvgate.properties.ops.attention.capabilities import Capabilities
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features import DECLARABLE
from kvgate.properties.ops.attention.features.base import Simplest
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.ops.attention.strategies import models
from kvgate.properties.ops.attention.strategies.drawing import in_order
from kvgate.properties.ops.attention.strategies.probes import probes
from kvgate.properties.search.required import never_judged, unsampled
from kvgate.properties.spec.selection import reasons_against
from kvgate.runner.workers import protocol

_VERSIONED = ("kvgate", "torch", "triton", "numpy", "jax", "openvino")
_BYTES_PER_WORKER = 2 * 2**30  # of GPU memory: a context, and room for its cases
_TELLING_SIZES = {
    "page_size": (1, 7, 16, 32, 64, 544, 1024),
    "head_size": (8, 16, 32, 40, 64, 80, 96, 128, 192, 256),
    "gqa_ratio": (1, 2, 3, 4, 8, 16, 64),
}


def describe(tested: BackendUnderTest, model: tuple[Case, ...]) -> protocol.Description:
    c, gpu = tested.capabilities, tested.device != "cpu"
    if problem := mismatch(tested.backend):
        raise CannotRun(problem)
    reasons = {name: why_not(tested.backend, name) for name in vocabulary.PROPERTIES}
    if not any(reason is None for reason in reasons.values()):
        raise CannotRun("the target defines neither forward nor any operation on the cache")
    applicable = tuple(name for name, reason in reasons.items() if not reason)
    if problem := never_judged(c, applicable):
        raise CannotRun(problem)
    refused = [reason for layer in model if (reason := models.reason_against(layer, c))]
    if model and len(refused) == len(model):
        raise CannotRun(f"the target supports no layer of the model: {refused[0]}")
    room = torch.cuda.mem_get_info()[1] * torch.cuda.device_count() if gpu else 0
    modules = [sys.modules[name] for name in _VERSIONED if sys.modules.get(name)]
    versions = {module.__name__: str(module.__version__) for module in modules}
    caveats = [] if model else unsampled(c)
    if impossible := [name for name in HAZARDS if c.rules_out(name)]:
        caveats.append(f"not tested, since its arrays have no strides: {', '.join(impossible)}")
    return protocol.Description(
        device=torch.cuda.get_device_name() if gpu else "cpu",
        gpu=gpu,
        room_for_workers=room // _BYTES_PER_WORKER if gpu else None,
        versions=versions | {"python": platform.python_version()},
        assumes=in_order(vocabulary.ASSUMPTIONS, c.assumes),
        skipped={name: reason for name, reason in reasons.items() if reason},
        simplest=simplest(c),
        caveats=caveats,
        stand_ins=list(tested.backend.stand_ins),
        left_out=models.undeclared_layers(model, c),
        declares=_declares(tested),
        declared=_declared(c),
    )


def simplest(c: Capabilities) -> Simplest:
    named = {field: tuple(names) for field, names in _named(c).items()}
    numbers = sizes.page_sizes(c), sizes.head_sizes(c), sizes.gqa_ratios(c)
    return Simplest(named["attn_type"], named["dtype"], named["kv_dtype"], *numbers)


def _declared(c: Capabilities) -> protocol.Declared:
    declared: protocol.Declared = {**_named(c)}
    for name, telling in _TELLING_SIZES.items():
        given: Sizes = getattr(c, f"{name}s")
        if callable(given):
            declared[name] = [*(str(size) for size in telling if allows(given, size)), "..."]
        else:
            declared[name] = None if given is None else [str(size) for size in given]
    declared["max_query_len"] = [str(c.max_query_len)] if c.max_query_len else None
    declared["layout"] = list(in_order(vocabulary.LAYOUTS, {c.layout, *c.other_layouts}))
    return declared | {"features": list(in_order(DECLARABLE, c.features))}


def _declares(tested: BackendUnderTest) -> dict[str, str]:
    c, declared = tested.capabilities, _declared(tested.capabilities)
    features = {x: "always" if x in c.requires else "yes" for x in declared.pop("features") or ()}
    words = {name: "any" if x is None else " ".join(x) for name, x in declared.items()}
    return words | features


def survey(tested: BackendUnderTest, case: Case | None) -> protocol.Surveyed:
    attends = why_not(tested.backend, "visibility")
    reasons = (
        [] if case is None else [attends] if attends else reasons_against(tested.backend, case)
    )

    def refuses(probe: Case) -> bool:
        try:
            return bool(tested.backend.unsupported(probe))
        except Exception:  # it need not expect what is not declared
            return False

    outside = {} if attends else probes(tested.capabilities, refuses)
    declares = _declares(tested)
    settings = {name: words for name, words in declares.items() if name not in DECLARABLE}
    features = {name: declares.get(name, "-") for name in DECLARABLE}
    return protocol.Surveyed(settings | features, reasons, outside)


def _named(c: Capabilities) -> dict[str, list[str]]:
    return {
        "attn_type": in_order(vocabulary.ATTN_TYPES, c.attn_types),
        "dtype": in_order(vocabulary.DTYPES, c.dtypes),
        "kv_dtype": in_order(vocabulary.KV_DTYPES, c.kv_dtypes),
    }
