"""A soft cap on the scores: s becomes cap * tanh(s / cap)."""

from ..mistake import Mistake
from .base import Feature


class Softcap(Feature):
    name, without = "softcap", "with the softcap off"
    fields, options = ("softcap",), {"softcap": "softcap"}
    label, values = "softcap {case.softcap:g}", (30.0, 1.0, 5.0, 50.0)
    rare, architectural = False, True
    mistakes = (Mistake.of_options("softcap-ignored", "the softcap is ignored", softcap=None),)
