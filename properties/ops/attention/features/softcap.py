"""A soft cap on the scores: s becomes cap * tanh(s / cap)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices

from ..mistake import Mistake
from .base import BaseBatch, BaseCase, Declared, Factor, Feature

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    softcap: Factor | None = None


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    softcap: float | None


class Softcap(Feature[Parameters]):
    name, without = "softcap", "with the softcap off"
    off, options = {"softcap": None}, {"softcap": "softcap"}
    rare, architectural = False, True
    mistakes = (Mistake.of_options("softcap-ignored", "the softcap is ignored", softcap=None),)

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        return {"softcap": choices.pick((30.0, 1.0, 5.0, 50.0))}

    def words(self, case: Parameters) -> str:
        return f"softcap {case.softcap:g}"
