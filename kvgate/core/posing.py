"""The GPU that other projects' code is told it runs on, where there is none."""

from contextvars import ContextVar
from types import SimpleNamespace

from kvgate.core.gpus import GPUS

ASKED: ContextVar[str | None] = ContextVar("arch", default=None)  # as in --arch

_MARKETED_AS = {
    "sm80": "NVIDIA A100",
    "sm86": "NVIDIA A10",
    "sm89": "NVIDIA L40S",
    "sm90": "NVIDIA H100",
    "sm100": "NVIDIA B200",
    "gfx942": "AMD Instinct MI300X",
    "gfx950": "AMD Instinct MI355X",
    "gfx1100": "AMD Radeon RX 7900 XTX",
}


def arch(default: str = "sm90") -> str:
    return ASKED.get() or default


def capability(name: str) -> tuple[int, int]:
    """As torch reports it: (9, 0) for sm90, and (9, 4) for gfx942."""
    version = GPUS[name].arch
    return divmod(version if isinstance(version, int) else int(version[3:-1]), 10)


def pose_as(name: str) -> None:
    """Make torch's questions about the device get this GPU's answers, for the whole process."""
    import torch

    ASKED.set(name)
    gpu, (major, minor) = GPUS[name], capability(name)
    properties = SimpleNamespace(
        name=_MARKETED_AS[name],
        major=major,
        minor=minor,
        gcnArchName=name,
        warp_size=gpu.warp,
        total_memory=80 << 30,
        multi_processor_count=gpu.sms,
        shared_memory_per_block_optin=gpu.shared_memory,
    )
    answers = {
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
    }
    for question, answer in answers.items():
        setattr(torch.cuda, question, lambda device=None, answer=answer: answer)
