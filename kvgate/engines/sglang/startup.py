"""Start SGLang, and tell it which GPU it has if there is none."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kvgate.core import posing
from kvgate.core.gpus import GPUS
from kvgate.engines.engine import Engine


class Sglang(Engine):
    label = "SGLang"
    unused = """aiohttp blake3 compressed_tensors dill einops fastapi gguf jsonschema meteorjson
    partial_json_parser pybase64 referencing requests sentencepiece torchvision tvm_ffi urllib3
    uvicorn zmq"""

    def _set_up(self) -> None:
        # The GPU's generation picks the tile sizes, and its SM count picks the decode's splits.
        if gpu := self.posed:
            posing.pose_as(gpu)
            self.module("kernels.arch")._DEVICE_ARCH = self.module("kernels.arch._cuda").CudaArch()
            utils = self.module("srt.utils")
            utils.get_device_core_count = lambda device_id=0: GPUS[gpu].sms
            utils.get_device_capability = lambda device_id=None: posing.capability(gpu)

    def _import_layers(self) -> None:
        self.module("srt.layers.attention.triton_backend")

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Also silence SGLang's warnings of each library that it lacks, and hide two libraries.

        SGLang uses AITER and vLLM if it finds them. Without a GPU, they fail to import in ways that
        SGLang does not expect.
        """
        with super().importing(), warnings.catch_warnings(action="ignore"), ExitStack() as undo:
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            if self.posed:
                for name in {"aiter", "vllm"} - sys.modules.keys():
                    sys.modules[name] = None  # type: ignore[assignment]
                    undo.callback(sys.modules.pop, name)
            yield


SGLANG = Sglang("sglang", "SGLang 1.0")
