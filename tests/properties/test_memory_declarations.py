"""A backend may declare that its cache is packed, that page 0 is reserved, and variants."""

import pytest

from kvgate import Capabilities, Case
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.protocol import Target
from tests.faults.model import Model
from tests.helpers import codes

CASES = [Case(seqs=[(3, 40), (1, 7)], hazards=x) for x in ([], ["shuffled_pages", "null_page"])]


class SkipsPageZero(Model):
    def sequence(self, b, seq, start, end, keys):
        output, lse = super().sequence(b, seq, start, end, keys)
        return output * bool(b.block_table[seq, 0]), lse


class FindsValuesAfterKeys(Model):
    def gather(self, b, cache, page, offset):
        if cache is b.value_cache:
            keys = b.key_cache
            cache = keys.as_strided(
                keys.shape, keys.stride(), keys.storage_offset() + keys.shape[3]
            )
        return super().gather(b, cache, page, offset)


class WrongInOneVariant(Model):
    capabilities = Capabilities(variants=["eager", "split"])

    def scale(self, b):
        return b.scale * (2 if b.variant == "split" else 1)


@pytest.mark.parametrize(
    ("kernel", "field"),
    [(SkipsPageZero, "reserves_page_zero"), (FindsValuesAfterKeys, "packed_kv")],
)
def test_a_kernel_that_relies_on_its_engines_memory_passes_only_if_it_says_so(kernel, field):
    backend = kernel()
    assert codes(backend, CASES[0])
    backend.capabilities = Capabilities(**{field: True})
    assert [codes(backend, case) for case in CASES] == [[], []]


def test_each_variant_is_checked(pool):
    settings = Settings(properties=["accuracy"], fail_fast=True, effort=Effort(findings=0))
    result = check(pool, Target(f"{__name__}:WrongInOneVariant"), settings)
    assert [finding.case.variant for finding in result.findings] == ["split"]
