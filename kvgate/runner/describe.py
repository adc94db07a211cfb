"""A loaded target, in words and plain values that can leave its worker."""

import sys

import torch

from kvgate.core import vocabulary
from kvgate.core.backend import mismatch, why_not
from kvgate.core.capabilities import Capabilities, Sizes, allows
from kvgate.core.case import Case
from kvgate.core.errors import CannotRun
from kvgate.core.selection import reasons_against
from kvgate.properties import models, sizes
from kvgate.properties.probes import probes
from kvgate.properties.strategies import in_order
from kvgate.properties.subject import Subject
from kvgate.runner import protocol

_BYTES_PER_WORKER = 2 * 2**30  # of GPU memory: a context, and room for its cases
_TELLING_SIZES = {
    "page_size": (1, 7, 16, 32, 64, 544, 1024),
    "head_size": (8, 16, 32, 40, 64, 80, 96, 128, 192, 256),
    "gqa_ratio": (1, 2, 3, 4, 8, 16, 64),
}


def describe(subject: Subject, model: tuple[Case, ...]) -> protocol.Description:
    c, gpu = subject.capabilities, subject.device != "cpu"
    if problem := mismatch(subject.backend):
        raise CannotRun(problem)
    reasons = {name: why_not(subject.backend, name) for name in vocabulary.PROPERTIES}
    if not any(reason is None for reason in reasons.values()):
        raise CannotRun("the target defines neither forward nor any operation on the cache")
    refused = [reason for layer in model if (reason := models.reason_against(layer, c))]
    if model and len(refused) == len(model):
        raise CannotRun(f"the target supports no layer of the model: {refused[0]}")
    named = _named(c)
    room = torch.cuda.mem_get_info()[1] * torch.cuda.device_count() if gpu else 0
    modules = [sys.modules[name] for name in ("kvgate", "torch", "triton") if sys.modules.get(name)]
    return protocol.Description(
        device=torch.cuda.get_device_name() if gpu else "cpu",
        gpu=gpu,
        room_for_workers=room // _BYTES_PER_WORKER if gpu else None,
        versions={module.__name__: str(module.__version__) for module in modules},
        assumes=in_order(vocabulary.ASSUMPTIONS, c.assumes),
        skipped={name: reason for name, reason in reasons.items() if reason},
        declared=to_cover(c),
        simplest={
            **{name: list(values) for name, values in named.items()},
            "page_size": list(sizes.page_sizes(c)),
            "head_size": list(sizes.head_sizes(c)),
            "gqa_ratio": list(sizes.gqa_ratios(c)),
        },
        caveats=[f"a layer of the model was left out: {reason}" for reason in refused],
        declares=_declares(subject),
    )


def to_cover(c: Capabilities) -> dict[str, list[str]]:
    """By field of a case, the values that are declared one by one."""
    listed = {name: getattr(c, f"{name}s") for name in _TELLING_SIZES}
    return {
        **_named(c),
        **{name: [*map(str, x)] for name, x in listed.items() if isinstance(x, tuple)},
        "features": in_order(vocabulary.CASE_FEATURES, c.features),
        "layout": in_order(vocabulary.LAYOUTS, {*c.other_layouts} - {c.layout}),
    }


def _declares(subject: Subject) -> dict[str, str]:
    c = subject.capabilities
    declares = {name: " ".join(values) for name, values in _named(c).items()}
    declares |= {name: _sizes(getattr(c, f"{name}s"), x) for name, x in _TELLING_SIZES.items()}
    declares["max_query_len"] = str(c.max_query_len or "any")
    declares["layout"] = " ".join(in_order(vocabulary.LAYOUTS, {c.layout, *c.other_layouts}))
    for name in in_order(vocabulary.FEATURES, c.features):
        declares[name] = "always" if name in c.requires else "yes"
    return declares


def survey(subject: Subject, case: Case | None) -> protocol.Surveyed:
    attends = why_not(subject.backend, "visibility")
    reasons = (
        [] if case is None else [attends] if attends else reasons_against(subject.backend, case)
    )
    return protocol.Surveyed(
        _declares(subject), reasons, {} if attends else probes(subject.capabilities)
    )


def _named(c: Capabilities) -> dict[str, list[str]]:
    return {
        "attn_type": in_order(vocabulary.ATTN_TYPES, c.attn_types),
        "dtype": in_order(vocabulary.DTYPES, c.dtypes),
        "kv_dtype": in_order(vocabulary.KV_DTYPES, c.kv_dtypes),
    }


def _sizes(declared: Sizes, telling: tuple[int, ...]) -> str:
    if callable(declared):
        return " ".join([*(str(size) for size in telling if allows(declared, size)), "..."])
    return "any" if declared is None else " ".join(map(str, declared))
