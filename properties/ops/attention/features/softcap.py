"""A soft cap on the scores: s becomes cap * tanh(s / cap)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case


class Softcap(Feature):
    name, without = "softcap", "with the softcap off"
    off, options = {"softcap": None}, {"softcap": "softcap"}
    rare, architectural = False, True
    mistakes = (Mistake.of_options("softcap-ignored", "the softcap is ignored", softcap=None),)

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"softcap": choices.pick((30.0, 1.0, 5.0, 50.0))}

    def words(self, case: Case) -> str:
        return f"softcap {case.softcap:g}"
