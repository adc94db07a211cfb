"""Files that hold a case's numbers as well as its settings. Torch is loaded only on demand."""

from pathlib import Path

from kvgate.properties.ops.attention.case import Case

SUFFIX = ".safetensors"


def is_capture(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def is_captured(case: Case) -> bool:
    """Whether the case's numbers come from a capture, and not from its seed."""
    return case.excerpt is not None


def load(path: Path) -> Case:
    from kvgate.properties.ops.attention.inputs import captured

    return captured.load(path).case


def save(case: Case, path: Path) -> None:
    from kvgate.properties.ops.attention.checks.reference_step import save_as_capture

    save_as_capture(case, path)
