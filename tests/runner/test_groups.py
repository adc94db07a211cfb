"""Which findings are merged as one bug, and which are kept apart."""

import pytest

from kvgate import Capabilities, Case
from kvgate.core.verdict import Diagnosis, Failure
from kvgate.runner.result import Finding
from kvgate.runner.triage.groups import Group
from kvgate.runner.triage.investigation import Examined
from kvgate.runner.triage.signature import Condition, Signature


def group(code, cause, needs, location=""):
    case, failure = Case(), Failure(code, "", location)
    signature = Signature(
        failure, frozenset(map(Condition, needs)), Capabilities().simplest(), case
    )
    return Group.of(Finding(case, failure, Diagnosis(cause)), Examined(signature, needs, {}))


@pytest.mark.parametrize(
    ("cause", "location", "is_merged"),
    [
        ("null_page", "kernel.py:90", True),
        ("null_page", "other.py:90", False),
        ("stale_ids", "kernel.py:90", False),
    ],
)
def test_stray_reads_with_one_cause_in_one_file_are_one_bug(cause, location, is_merged):
    first = group("out-of-bounds", "null_page", ("null_page",), "kernel.py:40")
    assert group("out-of-bounds", cause, (cause,), location).is_variant_of(first) == is_merged


def test_stray_reads_in_one_file_are_kept_apart_if_no_cause_is_known():
    first = group("out-of-bounds", "out-of-bounds", ("padding",), "kernel.py:40")
    second = group("out-of-bounds", "out-of-bounds", ("sequences",), "kernel.py:90")
    assert not second.is_variant_of(first)


@pytest.mark.parametrize(("cause", "is_merged"), [("precision", True), (None, False)])
def test_losses_of_precision_that_need_no_setting_are_one_bug(cause, is_merged):
    first = group("imprecise-output", "precision", ("inputs", "near_cap"))
    second = group("wrong-output", cause, ("inputs", "heavy_key"))
    assert second.is_variant_of(first) == is_merged
