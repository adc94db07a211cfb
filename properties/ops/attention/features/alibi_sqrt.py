"""Square-root ALiBi: the bias grows with the root of the distance, and later keys get none."""

from dataclasses import dataclass

from ..mistake import Mistake
from .base import BaseBatch, BaseCase, Feature


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    alibi_sqrt: bool = False


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    alibi_sqrt: bool = False  # the slopes multiply sqrt(p - j), for j <= p


class AlibiSqrt(Feature[Parameters]):
    name, without = "alibi_sqrt", "with linear ALiBi"
    off, options = {"alibi_sqrt": False}, {"alibi_sqrt": "alibi_sqrt"}
    attn_types, needs = ("decoder", "encoder", "encoder_only"), ("alibi",)
    architectural = True
    mistakes = (Mistake.of_options("alibi-linear", "the ALiBi bias is linear", alibi_sqrt=False),)
