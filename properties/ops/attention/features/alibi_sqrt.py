"""Square-root ALiBi: the bias grows with the root of the distance, and later keys get none."""

from ..mistake import Mistake
from .base import Feature


class AlibiSqrt(Feature):
    name, without = "alibi_sqrt", "with linear ALiBi"
    fields, options = ("alibi_sqrt",), {"alibi_sqrt": "alibi_sqrt"}
    attn_types, needs = ("decoder", "encoder", "encoder_only"), ("alibi",)
    architectural = True
    mistakes = (Mistake.of_options("alibi-linear", "the ALiBi bias is linear", alibi_sqrt=False),)
