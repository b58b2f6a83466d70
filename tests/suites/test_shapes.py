"""What the manual promises for the four models, at a small size: a free batch, free sides, and end to end."""

import json

import pytest

from suites import catalog

pytestmark = pytest.mark.slow


def rows_of(sandbox, model, *flags):
    flags = *flags, "--dynamic", "--weights=synthetic", "--inputs=2", "--device=cpu", "--json"
    rows = json.loads(sandbox.call("check", model, *flags)[0])["results"]
    assert {row["status"] for row in rows} == {"ok"}
    return [row for row in rows if row["backend"] != "eager"]


@pytest.mark.parametrize("model", catalog.SUITES["all"])
def test_one_build_serves_a_free_batch_and_free_sides(sandbox, model):
    rows = rows_of(sandbox, model, "--batch=1,2", "--size=64x64,96x128", "--backend=onnxruntime")
    assert {(row["batch"], row["size"]) for row in rows} == {(1, "64x64"), (2, "64x64"), (1, "96x128"), (2, "96x128")}
    assert {row["recipe"] for row in rows} == {"saved_graph"}


@pytest.mark.parametrize("model", catalog.SUITES["detection"])
def test_a_detector_runs_end_to_end_with_a_free_batch(sandbox, model):
    rows = rows_of(sandbox, model, "--batch=1,2", "--quick", "--end-to-end", "--score=0.05", "--backend=onnxruntime")
    assert [row["boxes_compared"] > 0 for row in rows] == [True, True]
