"""Every property, against kvgate's Triton kernels."""

import kvgate
from tests.helpers import needs_triton

test_triton = needs_triton(kvgate.gate("triton"))
