"""SGLang's Triton kernels for sparse MLA, for packed rows and for merging ranks."""

import sys
from unittest import mock

import torch
from torch import Tensor

from kvgate import Batch, Capabilities, Case
from kvgate.adapters import listed
from kvgate.adapters.engine_kernels import EngineKernels
from kvgate.core.gpus import GPUS
from kvgate.engines.sglang.startup import SGLANG
from kvgate.reference import packed


class SglangSparseMla(EngineKernels):
    """The target `sglang-sparse-mla`: SGLang's sparse kernel, and its writes of packed rows."""

    engine = SGLANG
    # The kernels take a row's width as its stride. The MXFP4 write skips slot 0, the padding.
    capabilities = Capabilities(
        dtypes={"bfloat16"},
        requires={"mla", "token_sparse"},
        row_formats=["fp8_ds_mla", "fp8_ds_mla_ue8m0", "mxfp4_mla_rope"],
        features={"lse", "non_causal"},
        reserves_page_zero=True,
        assumes={"dense_strides"},
    )
    stand_ins = ("the scatter of 16-bit and fp8 rows, by torch",)

    def load(self) -> None:
        ops = "kernels.ops"
        self.attend = self.find(f"{ops}.attention.dsa.triton_sparse_mla", "triton_sparse_mla_fwd")
        self.fp8 = self.find(f"{ops}.quantization.dsa_quant_k_cache", "quantize_k_cache")
        self.fp4 = self.find(f"{ops}.kvcache.dsa_quant_mxfp4", "set_mla_kv_buffer_mxfp4")
        if SGLANG.posed:  # the launcher asks the driver about the current device
            gpu, module = GPUS[SGLANG.posed], sys.modules[self.attend.__module__]
            vars(module)["_max_shared_memory"] = lambda device: gpu.shared_memory
            mock.patch("torch.cuda.current_device", lambda: 0).start()

    def unsupported(self, case: Case) -> str | None:
        fp4 = case.row_format is not None and case.row_format.codes == "e2m1"
        if fp4 and {"padded_cache", "far_strides"} & {*case.hazards}:
            return "the MXFP4 write takes a flat cache, which has no gaps between pages"
        return None

    def update_cache(self, batch: Batch) -> None:
        b, fmt, rank = batch, batch.row_format, batch.output.shape[2]
        assert b.key is not None
        slots, key = b.slot_mapping, b.key[: len(b.slot_mapping)]
        if fmt is not None and fmt.codes == "e2m1":
            (nope, rope), cache = key.split(rank, 2), b.key_cache.view(-1, *b.key_cache.shape[2:])
            return SGLANG.call(
                self.fp4, cache=cache, loc=slots.clamp(min=0), k_nope=nope, k_rope=rope
            )
        if fmt is not None:
            rows = SGLANG.call(self.fp8, cache_k=key[:, None], scale_ue8m0=fmt.power_of_two)
            key = rows[:, 0].view(torch.uint8)
        live = slots[slots >= 0]
        b.key_cache[live // b.page_size, live % b.page_size] = key[slots >= 0]

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.capabilities.refuse_undeclared(batch)
        b, fmt, (rows, indices) = batch, batch.row_format, listed.as_rows(batch)
        nope, rope = b.query[: b.num_actual_tokens].split(b.output.shape[2], 2)
        output, lse = SGLANG.call(
            self.attend,
            q_nope=nope,
            q_rope=rope,
            kv=rows,
            indices=indices,
            sm_scale=b.scale,
            return_lse=True,
            kv_format="mxfp4" if fmt is not None and fmt.codes == "e2m1" else "auto",
        )
        return output[0], lse


class SglangNvfp4(EngineKernels):
    """The target `sglang-nvfp4`: where SGLang puts the codes and scales of an SM100 cache.

    SGLang keeps codes and scales in separate tensors. Here each page is put together from them.
    """

    engine = SGLANG
    capabilities = Capabilities(
        page_sizes=lambda size: size % 4 == 0,
        head_sizes=lambda size: size % 64 == 0,
        layout="hnd",
        requires={"packed_rows"},
        row_formats=["nvfp4_sm100"],
        assumes={"dense_strides", "small_pool"},
    )
    stand_ins = ("the compiled quantisation, by the oracle",)

    def load(self) -> None:
        self.store = self.find("srt.layers.quantization.nvfp4_kv_cache", "store_nvfp4_kv_cache")

    def update_cache(self, batch: Batch) -> None:
        b, fmt, live = batch, batch.row_format, (batch.slot_mapping >= 0).nonzero()[:, 0]
        assert b.key is not None and b.value is not None and fmt is not None
        (pages, heads, size, _), channels = b.key_cache.shape, b.key.shape[2]
        given, views = dict[str, Tensor](), list[tuple[str, Tensor]]()
        for name, rows, cache, scale in (
            ("k", b.key, b.key_cache, b.k_scale),
            ("v", b.value, b.value_cache, b.v_scale),
        ):
            stored = packed.pack(packed.quantize(rows[live], fmt, scale), fmt)
            pieces = packed.pieces_of(stored, fmt, channels)
            codes, scales = cache.flatten(1).split(heads * size * channels // 2, 1)
            codes = codes.view(pages, heads, size, -1).transpose(1, 2)
            views += [(f"{name}_dst", codes), (f"{name}_scale_native_dst", scales)]
            given |= {f"{name}_src": pieces["codes"], f"{name}_scale_src": pieces["scales"]}
        given = {
            name: x.clone(memory_format=torch.contiguous_format)
            for name, x in (*given.items(), *views)
        }
        unused = dict.fromkeys(("k_scale_linear_dst", "v_scale_linear_dst"))
        SGLANG.call(self.store, loc=b.slot_mapping[live], page_size=size, **given, **unused)
        for name, view in views:
            view.copy_(given[name])


class SglangRanks(EngineKernels):
    """The target `sglang-ranks`: SGLang's merge of every rank's attention."""

    engine = SGLANG
    # An empty rank's output is multiplied by a zero weight.
    capabilities = Capabilities(
        head_sizes=[16, 32, 64, 128, 256, 512],
        features={"merge_ranks", "lse"},
        assumes={"finite_unused_slots"},
    )

    def load(self) -> None:
        self.combine = self.find("kernels.ops.attention.dcp_kernels", "dcp_lse_combine_triton")

    def merge_ranks(self, outputs: Tensor, lses: Tensor, base_2: bool) -> tuple[Tensor, Tensor]:
        return SGLANG.call(
            self.combine,
            recv_output=outputs,
            recv_lse=lses,
            is_lse_base_on_e=not base_2,
            return_lse=True,
        )
