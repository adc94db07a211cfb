"""A setting of the backend's own that must not change the answer, such as a server's flag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from kvgate.core.choices import Choices

from .base import BaseBatch, BaseCase, Declared, Feature


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    variant: Annotated[str, Meta(min_length=1, max_length=100)] | None = None


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    variant: str | None = None  # one of the backend's `variants`, or None for its defaults


class Variant(Feature[Parameters]):
    """A backend declares this through `variants`."""

    name, without = "variant", "with the backend's default settings"
    off = {"variant": None}
    declarable = False

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        return {"variant": choices.pick(declared.variants)}

    def words(self, case: Parameters) -> str:
        return f"with {case.variant}"

    def batch_fields(self, case: Parameters, options: list[Any]) -> Mapping[str, Any]:
        return {"variant": case.variant}
