"""The order inside a vLLM backend's pages is read from where its write put the tokens."""

import pytest

from kvgate import Capabilities, Case
from kvgate.core.errors import CannotRun
from kvgate.engines.steps import trial_batch
from kvgate.engines.vllm import page_layout
from kvgate.reference import layouts
from kvgate.reference.cache import Cache

CASE = Case(property="write", inputs="randn", kv_heads=3, head_size=64, seqs=[(3, 3)])


def written(layout, change=lambda rows: rows):
    batch = trial_batch(CASE, Capabilities(), "cpu")
    for part in layouts.PARTS:
        pages = getattr(batch, f"{part}_cache")
        arranged = pages.view(layouts.shape(layout, part, pages.dtype, *pages.shape))
        Cache.of(arranged, part, 1.0, layout).write(
            batch.slot_mapping, change(getattr(batch, part))
        )
    return batch


@pytest.mark.parametrize("layout", layouts.AXES)
def test_each_known_order_is_found(layout):
    assert page_layout.written_by(written(layout)) == layout


def test_a_writer_that_loses_a_head_keeps_its_order_and_is_left_to_the_gate():
    batch = written("rocm", lambda rows: rows * rows.new_tensor([1, 1, 0])[:, None])
    assert page_layout.written_by(batch) == "rocm"


def test_an_unknown_order_is_refused_and_not_blamed():
    with pytest.raises(CannotRun, match="an order that kvgate does not know"):
        page_layout.written_by(written("nhd", lambda rows: rows.flip(-1)))
