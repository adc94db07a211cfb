"""Read and write captures, which hold a call's tensors. Torch is loaded only on demand."""

from pathlib import Path

from kvgate.properties import operations
from kvgate.properties.spec.case import BaseCase

SUFFIX = ".safetensors"


def is_capture(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def is_captured(case: BaseCase) -> bool:
    """Return whether the case's numbers are a part of a capture, and do not come from its seed."""
    return case.place_in_capture is not None


def load(path: Path) -> BaseCase:
    from kvgate.properties.captures import operation_in

    return operation_in(path).load_capture(path)


def save(case: BaseCase, path: Path) -> None:
    operations.of(case).save_excerpt(case, path)
