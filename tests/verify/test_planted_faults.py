"""Plant the faults of benchmarks/error_rates in the real models, at a small size."""

from functools import partial

import pytest

from benchmarks.error_rates import faults, sequences
from harness import Workload
from suites import catalog

pytestmark = pytest.mark.slow

BOXES = {"boxes_one_pixel_off": "moved", "classes_swapped": "relabelled", "box_lost": "missing"}


@pytest.mark.parametrize("model", catalog.SUITES["all"])
def test_every_fault_is_caught_and_the_model_itself_passes(backends_for, model):
    loaded = backends_for(catalog.build(model, batch=2, size=catalog.MODELS[model].quick_size))
    assert loaded(lambda module: module).verify().verdict.status == "ok"
    for name in faults.for_model(model):
        row = loaded(partial(faults.FAULTS[name], model)).verify().verdict
        assert row.status == "wrong", name
        if model in faults.DETECTORS and name in BOXES:
            assert getattr(row.boxes, BOXES[name]) > 0, name


@pytest.mark.parametrize("model", sequences.MODELS)
def test_every_fault_in_a_sequence_model_is_caught(backends_for, model):
    module, example = sequences.MODELS[model](width=32, depth=2)
    loaded = backends_for(Workload(module=module, inputs=example))
    assert loaded(lambda module: module).verify().verdict.status == "ok"
    for name, fault in sequences.FAULTS.items():
        assert loaded(partial(fault, example=example)).verify().verdict.status == "wrong", name
