import gc
import tempfile
import tracemalloc

import numpy as np
import pytest

from harness.verify import large_arrays, scale, tensors
from harness.verify.tensors import ReferenceOutput


def rectified(shape):
    generator = np.random.default_rng(0)
    values = generator.normal(size=shape).clip(min=0) * 10.0 ** generator.integers(-3, 3, shape[-1])
    return values, np.abs(values).astype(np.float32)


def test_the_scale_does_not_depend_on_the_size_of_a_block(monkeypatch):
    values, sensitivity = rectified((3, 20, 17))
    values[1], sensitivity[1] = 0, 0
    whole = scale.scale_of(values, sensitivity)
    for module in (large_arrays, scale):
        monkeypatch.setattr(module, "BLOCK", 7)
    np.testing.assert_allclose(scale.scale_of(values, sensitivity), whole, rtol=1e-12)


def test_a_comparison_takes_few_copies_of_an_output_and_finds_one_wrong_value():
    values, sensitivity = rectified((1, 16, 512, 512))
    got = values.astype(np.float32)
    got[0, 9, 500, 3] += 100
    tracemalloc.start()
    try:
        diff = tensors.tensor_diff(ReferenceOutput(values, sensitivity=sensitivity), got)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "at [0, 9, 500, 3]" in diff.detail
    assert f"1 of {got.size} values is off" in diff.detail
    assert peak < 4 * got.nbytes


@pytest.mark.parametrize(("length", "files"), [(10, 0), (1 << 20, 1)])
def test_large_outputs_wait_on_disk_for_as_long_as_they_are_needed(tmp_path, monkeypatch, length, files):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    outputs = {"b": np.arange(length, dtype=float), "a": np.array(True)}
    kept = large_arrays.kept(outputs)
    assert (list(kept), "c" in kept, kept.get("c"), len(list(tmp_path.iterdir()))) == (["b", "a"], False, None, files)
    np.testing.assert_equal(dict(kept), outputs)
    del kept
    gc.collect()
    assert not list(tmp_path.iterdir())
