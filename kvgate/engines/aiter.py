"""Import the Triton unified attention of AMD's AITER, without the rest of AITER."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kvgate.core import posing
from kvgate.core.gpus import GPUS
from kvgate.engines.peer import Peer, StandIns, interpreted


def _stand_ins(root: Path) -> StandIns:
    """In the interpreter, pose as the AMD GPU that --arch names, or else as an MI355X."""
    packages: StandIns = {"ops.triton.attention": {}, "ops.triton.utils._triton": {}}
    if not interpreted():
        return packages
    name = posing.arch() if posing.arch().startswith("gfx") else "gfx950"
    gpu = SimpleNamespace(name=name, is_rdna=name.startswith("gfx1"))
    return packages | {
        "ops.triton._gluon_kernels": {"__path__": []},
        "ops.triton.utils._triton.arch_info": {"get_arch": lambda: name},
        "ops.triton.utils.device_info": {"get_num_sms": lambda: GPUS[name].sms},
        "ops.triton._triton_kernels.flash_attn_triton_amd.utils": {"get_arch": lambda: gpu},
    }


AITER = Peer("aiter", "AITER 0.1.7 and 0.1.20", _stand_ins)


def unified_attention(source: str | None) -> Any:
    """Return the function. Like AITER's `__init__.py`, also give its module the older name."""
    module = "ops.triton.unified_attention"
    if (AITER.locate(source) / "ops/triton/attention/unified_attention.py").exists():
        module = "ops.triton.attention.unified_attention"
    function = AITER.find(source, module, "unified_attention")
    sys.modules["aiter.ops.triton.unified_attention"] = AITER.module(module)
    return function
