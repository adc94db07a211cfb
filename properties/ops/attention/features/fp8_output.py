"""An output that is stored in e4m3fn."""

from .base import Feature


class Fp8Output(Feature):
    name, without = "fp8_output", "with an unquantised output"
    fields, shown_by = ("fp8_output",), "output_scale"
