"""FlashAttention 3 as two targets for the soak, with vLLM's unpacked wheel on PYTHONPATH.

Its LSE is wrong with sinks (docs/findings/kernels.md). Each of these leaves out one of the two, so
that any failure is a false alarm or a new finding.
"""

from dataclasses import replace

from kvgate.adapters.fa3 import FlashAttention3

_DECLARED = FlashAttention3.capabilities


class WithoutSinks(FlashAttention3):
    capabilities = replace(_DECLARED, features={*_DECLARED.features} - {"sinks"})


class WithoutLse(FlashAttention3):
    capabilities = replace(_DECLARED, features={*_DECLARED.features} - {"lse"})
