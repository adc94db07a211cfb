"""Import the Triton unified attention of AMD's AITER, without the rest of AITER."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.core.gpus import GPUS
from kvgate.engines.blanks import BlankModule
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


def _is_recent(source: str | None) -> bool:
    return (AITER.locate(source) / "ops/triton/attention/unified_attention.py").exists()


def unified_attention(source: str | None) -> Any:
    """Return the function. Like AITER's `__init__.py`, also give its module the older name."""
    module = "ops.triton.unified_attention"
    if _is_recent(source):
        module = "ops.triton.attention.unified_attention"
    function = AITER.find(source, module, "unified_attention")
    sys.modules["aiter.ops.triton.unified_attention"] = AITER.module(module)
    return function


def start_for_an_engine(folder: Path) -> None:
    """Give an engine AITER's Triton attention, from `folder` or from where it is installed.

    The rest of AITER is compiled, so a backend that calls it cannot run. Nothing is done if there
    is no AITER, since most backends for AMD GPUs do not need it.
    """
    source = str(folder) if (folder / "aiter").is_dir() else None
    try:
        AITER.locate(source)
    except CannotRun:
        return
    function, takes_an_fp8_query = unified_attention(source), _is_recent(source)

    def attend(**arguments: Any) -> Any:
        if arguments.get("q_descale") is not None and not takes_an_fp8_query:
            raise CannotRun("this AITER is older than the engine needs, and takes no fp8 query")
        return AITER.call(function, **arguments)

    module = AITER.module("ops.triton.unified_attention")
    module.unified_attention = attend
    sys.modules["aiter.ops.triton.attention.unified_attention"] = module  # its newer name
    for name in ("aiter.mla", "aiter.ops.triton.utils._triton.kernel_repr"):
        sys.modules.setdefault(name, BlankModule(name))
    sys.modules["aiter.jit"] = None  # type: ignore[assignment]  # It would look for a compiler.
    # A builder allocates the compiled MLA kernel's six buffers, even if another kernel will run.
    formats = {"fp8": torch.uint8, "fp16": torch.float16, "bf16": torch.bfloat16}
    vars(sys.modules["aiter"]).update(
        __getattr__=BlankModule("aiter").__getattr__,
        dtypes=SimpleNamespace(**formats, d_dtypes=formats),
        get_mla_metadata_info_v1=lambda *args, **kwargs: [(0, torch.int32)] * 6,
    )
