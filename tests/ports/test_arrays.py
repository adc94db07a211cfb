"""Backends that take the arrays of JAX, NumPy or any library with DLPack."""

import mmap
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import kvgate
from kvgate import Capabilities, Case
from kvgate.adapters.loading import backend_of
from kvgate.core.errors import CannotRun
from kvgate.properties.arrays import as_tensor, converter
from kvgate.properties.ops.attention.checks.step import written_batch
from kvgate.reference.cache import bits
from kvgate.runner.search.replay import replay
from kvgate.runner.workers.protocol import Target
from tests.faults.model import Model
from tests.helpers import ROOT, codes

EXAMPLE = ROOT / "examples/jax_kernel.py"
DECODE = Case(dtype="bfloat16", head_size=64, inputs="randn", seqs=((1, 40), (1, 3)))
FP8 = DECODE.but(kv_dtype="float8_e4m3fn", k_scale=0.3, v_scale=0.037)
PLAIN = Case(dtype="float32", inputs="randn", seqs=((3, 40), (1, 3)))


class InNumpy(kvgate.Backend):
    capabilities = Capabilities(arrays="numpy", dtypes={"float32"})

    def update_cache(self, b):
        self.write(b, b.key_cache, b.value_cache)

    def write(self, b, keys, values):
        assert type(keys) is np.ndarray
        at = np.divmod(b.slot_mapping, b.page_size)
        keys[at], values[at] = b.key, b.value
        return keys, values

    def forward(self, b):
        for name, x in vars(b).items():
            setattr(b, name, as_tensor(x))
        return Model().forward(b)[0].numpy()


class ReturnsItsCaches(InNumpy):
    def update_cache(self, b):
        return self.write(b, b.key_cache.copy(), b.value_cache.copy())


class ByDlpack(InNumpy):
    capabilities = Capabilities(arrays=np.from_dlpack, dtypes={"float32"})


class DropsItsCaches(ReturnsItsCaches):
    def update_cache(self, b):
        super().update_cache(b)


class ReturnsOneCache(ReturnsItsCaches):
    def update_cache(self, b):
        return super().update_cache(b)[0]


class ReturnsWiderCaches(ReturnsItsCaches):
    def update_cache(self, b):
        return [x.astype(np.float64) for x in super().update_cache(b)]


class ReturnsFreshCaches(InNumpy):
    def update_cache(self, b):
        return self.write(b, np.zeros_like(b.key_cache), np.zeros_like(b.value_cache))


class ScalesItsQuery(InNumpy):
    def update_cache(self, b):
        b.query *= 2
        super().update_cache(b)


class CompilesInXla(Model):
    """Several compilations, each shorter than the clock and together longer."""

    def __init__(self):
        self.jax = pytest.importorskip("jax")

    def forward(self, b):
        jax, start, count = self.jax, time.monotonic(), 0
        while time.monotonic() < start + 2:
            count += 1
            jax.jit(jax.numpy.sort).lower(np.zeros(count, np.float32)).compile()
        return super().forward(b)


@pytest.mark.parametrize(
    ("backend", "wanted"),
    [
        (InNumpy, []),
        (ReturnsItsCaches, []),
        (ByDlpack, []),
        (DropsItsCaches, ["wrong-write"]),
        (ReturnsOneCache, ["bad-return"]),
        (ReturnsWiderCaches, ["bad-return"]),
        (ReturnsFreshCaches, ["stray-write"]),
        (ScalesItsQuery, ["modified-input"]),
    ],
)
def test_a_cache_is_judged_alike_whether_it_is_written_or_returned(backend, wanted):
    assert codes(backend_of(backend), PLAIN)[:1] == wanted


@pytest.mark.parametrize(("becomes", "wanted"), [(-np.nan, []), (0, ["stray-write"])])
def test_a_returned_cache_may_spell_nan_another_way(becomes, wanted):
    class Respells(ReturnsItsCaches):
        def update_cache(self, b):
            return [np.where(np.isnan(x), np.float32(becomes), x) for x in super().update_cache(b)]

    assert codes(backend_of(Respells), PLAIN.but(hazards=("nan_tail",)))[:1] == wanted


def test_numpy_gets_the_strides():
    class Dense(InNumpy):
        def forward(self, b):
            assert b.query.flags.c_contiguous
            return super().forward(b)

    case = PLAIN.but(hazards=("strided_query",))
    assert (codes(backend_of(InNumpy), case), codes(backend_of(Dense), case)) == ([], ["raised"])


@pytest.mark.parametrize("library", ["numpy", "jax"])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
)
def test_every_code_comes_back_as_it_went(library, dtype):
    pytest.importorskip(library)
    sent = torch.arange(256, dtype=torch.uint8).view(dtype)
    array = converter(library)(sent)
    assert torch.equal(bits(as_tensor(array)), bits(sent))
    np.testing.assert_array_equal(np.asarray(array).astype(np.float32), sent.float().numpy())


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_assert_close_takes_arrays(library):
    pytest.importorskip(library)
    b, convert = written_batch(FP8), converter(library)
    output = Model().forward(b)[0]
    names = "query key_cache value_cache block_table query_start_loc seq_lens k_scale v_scale"
    arrays = {name: convert(getattr(b, name)) for name in names.split()}
    kvgate.assert_close(convert(output), **arrays)
    with pytest.raises(kvgate.Mismatch):
        kvgate.assert_close(convert(output * 1.1), **arrays)


def test_a_declared_operation_that_is_not_defined_is_refused():
    class Copies(InNumpy):
        capabilities = Capabilities(arrays="numpy", features={"page_copy"})

    with pytest.raises(CannotRun, match="does not define copy_pages"):
        backend_of(Copies)


def test_an_unknown_library_is_refused():
    with pytest.raises(ValueError, match="from_dlpack"):
        Capabilities(arrays="mlx")


def test_the_jax_example_passes_and_says_what_it_cannot_be_given(pool):
    pytest.importorskip("jax")
    padded = DECODE.but(property="write", padding=1, hazards=("nan_padding",))
    cases = {Path(str(i)): case for i, case in enumerate((DECODE, FP8, padded))}
    result = replay(pool, Target(f"{EXAMPLE}:Paged"), cases)
    assert (result.passed, result.cases) == (True, 3)
    assert any("have no strides" in x and "strided_query" in x for x in result.caveats)
    (finding,) = replay(pool, Target(f"{EXAMPLE}:Buggy"), {Path(): padded}).findings
    assert finding.failure.code == "stray-write"


def test_compiling_by_xla_is_not_a_hang(pool):
    pytest.importorskip("jax")
    result = replay(pool, Target(f"{__name__}:CompilesInXla", timeout=0.7), {Path(): PLAIN})
    assert (result.passed, result.findings) == (True, [])


class KeepsWhatItCompiled(Model):
    """Each call maps memory that it never frees, as XLA does."""

    def __init__(self):
        self.mapped = []

    def forward(self, b):
        self.mapped += [mmap.mmap(-1, 1) for _ in range(2000)]
        assert len(self.mapped) < 60_000
        return super().forward(b)


def test_a_worker_is_replaced_before_it_runs_out_of_mappings(pool):
    target = Target(f"{__name__}:KeepsWhatItCompiled")
    verdicts = pool.map(lambda worker, case: worker.run(target, case)[0], [PLAIN] * 35)
    assert {verdict.status for verdict in verdicts} == {"passed"}
