"""Tests of an ONNX file as the model: what is read from the file, and the verdict when runtimes disagree about it."""

import numpy as np
import onnx
import pytest
import torch

from harness import BadInput
from harness.backends import registry
from harness.backends.export import files
from harness.core.protocol import BuildReference, Export
from harness.models.restoring import fresh_workload
from harness.programs.onnx_file.module import OnnxGraph
from harness.programs.registry import program_of
from harness.verify.reference.stored import Reference
from harness.worker.loaded_backend import LoadedBackend

HEADER = '<ir_version: 10, opset_import: ["": 20]> g '
TOKENS = """(int64[1, 12] ids, int64[1, 12] attention_mask) => (float[1, 12] y)
    { i = Cast<to = 6>(ids)  w = Gather(table, i)  m = Cast<to = 1>(attention_mask)  y = Mul(w, m) }"""


def saved(text, **weights):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    onnx.save(model, "net.onnx")
    return "net.onnx"


def reference(job):
    program_of(job).build_reference(
        BuildReference(job=job, folder=job.folder, inputs=4, tolerance=None, int8_budget=None)
    )
    return Reference.read(job.folder)


def test_tokens_range_over_their_table_and_a_mask_stays_one(load_job):
    stored = reference(load_job(saved(TOKENS, table=np.random.default_rng(0).random(500, np.float32)))[0])
    ids, masks = map(torch.cat, zip(*map(stored.inputs, range(4)), strict=True))
    assert (stored.unverified_reason, ids.min(), ids.max(), masks.unique().tolist()) == (None, 0, 499, [0, 1])


def test_bytes_range_over_their_type(load_job):
    stored = reference(load_job(saved("(uint8[1, 9, 9, 3] x) => (float[1, 9, 9, 3] y) { y = Cast<to = 1>(x) }"))[0])
    assert (stored.unverified_reason, stored.inputs(0)[0].max() > 200) == (None, True)


def test_an_integer_of_unknown_range_is_named(load_job):
    stored = reference(load_job(saved("(int64[1, 12] steps) => (float[1, 12] y) { y = Cast<to = 1>(steps) }"))[0])
    assert "what values steps takes" in stored.unverified_reason.text


def test_the_batch_is_the_axis_that_is_named_so(load_job):
    info = load_job(saved("(float[steps, batch, 4] x) => (float[steps, batch, 4] y) { y = Tanh(x) }"), batch=3)[1]
    assert (info.batch, info.shapes) == (3, ((128, 3, 4),))


def test_a_file_that_draws_noise_is_random_and_keeps_no_state(load_job):
    text = "(float[1, 8] x) => (float[1, 8] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }"
    stored = reference(load_job(saved(text))[0])
    assert (stored.stateful, "as a random model does" in stored.unverified_reason.text) == (False, True)


def test_axes_without_names_follow_the_data_or_a_dim(load_job):
    model = saved("""(float[?, ?] wave, float[2, ?, 8] state) => (float[2, ?, 8] y)
        { axes = Constant<value_ints = [1]>()  level = ReduceMean(wave, axes)  y = Add(state, level) }""")
    np.savez("one.npz", wave=np.random.default_rng(0).random((1, 576), np.float32), state=np.ones((2, 1, 8), "f"))
    job, info = load_job(model, data="one.npz")
    assert (info.shapes, info.examples, reference(job).unverified_reason) == (((1, 576), (2, 1, 8)), 1, None)
    assert load_job(model, dims={"wave_1": 512, "state_1": 1})[1].shapes == ((1, 512), (2, 1, 8))


def test_a_guessed_size_that_the_file_rejects_is_named(load_job):
    model = saved("""(float[1, 3, height, width] x) => (float[3, 48, 320] y)
        { shape = Constant<value_ints = [3, 48, 320]>()  y = Reshape(x, shape) }""")
    with pytest.raises(BadInput, match=r"guessed --size 224x224; set .* --size, or .* --data .*shape:\{3,48,320\}"):
        load_job(model)
    assert load_job(model, size="48x320")[1].size == "48x320"


def test_an_input_that_sets_the_amount_of_work_is_never_made_up(load_job):
    model = saved("""(float[1, 8] x, float[1] speed) => (float[frames, 8] y)
        { ten = Constant<value_floats = [10.0]>()  count = Div(ten, speed)  rows = Cast<to = 7>(count)
          one = Constant<value_ints = [1]>()  repeats = Concat<axis = 0>(rows, one)  y = Tile(x, repeats) }""")
    with pytest.raises(BadInput, match=r"values of speed decide how much work .* the arrays x, speed"):
        load_job(model)
    np.savez("one.npz", x=np.random.default_rng(0).random((1, 8), np.float32), speed=np.float32([0.7]))
    stored = reference(load_job(model, data="one.npz")[0])
    speeds = {round(stored.inputs(index)[1].item(), 2) for index in range(len(stored.descriptions))}
    assert (speeds, stored.unverified_reason) == ({0.63, 0.7, 0.77}, None)


def test_a_file_says_what_precision_it_has(load_job):
    half = "(float[1, 4] x) => (float[1, 4] y) { h = Cast<to = 10>(x)  p = MatMul(h, w)  y = Cast<to = 1>(p) }"
    assert load_job(saved(half, w=np.eye(4, dtype=np.float16)))[1].precision == "fp16"


@pytest.mark.slow
def test_a_quantised_file_is_run_as_int8(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    text = """(float[4, 8] x) => (float[4, 8] y)
        { q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)  f = Cast<to = 1>(p)  y = Mul(f, s) }"""
    model = saved(text, w=np.random.default_rng(0).integers(-60, 60, (8, 8), np.int8))
    _, rows = sandbox.race("check", model, backends=["onnxruntime"], status=1)
    assert [(row["precision"], row["status"]) for row in rows.values()] == [("int8", "unverified")] * 2
    assert all("real inputs" in row["reason"] for row in rows.values())


@pytest.mark.parametrize(("faulty", "status"), [("the reference", "unverified"), ("the backend", "wrong")])
def test_a_second_evaluator_confirms_a_wrong_verdict(load_job, monkeypatch, faulty, status):
    job, _ = load_job(saved("(float[4, 9] x) => (float[4, 9] y) { y = Tanh(x) }"))
    with monkeypatch.context() as patch:
        if faulty == "the reference":
            honest = OnnxGraph.forward
            patch.setattr(OnnxGraph, "forward", lambda *args: [1.01 * output for output in honest(*args)])
        reference(job)
    backend, path = registry.create("openvino"), files.path_of("onnx", job.folder)
    program_of(job).export(fresh_workload(job), Export(job=job, folder=job.folder, form="onnx", dynamic_int8=False))
    if faulty == "the backend":
        (model := onnx.load(path)).graph.node[0].op_type = "Softsign"
        onnx.save(model, path)
    backend.build(path, job.settings, job.folder)
    row = LoadedBackend(program_of(job), backend, path, job.folder, job.folder, lambda stage: None).verify().verdict
    assert (row.status, "ONNX's own evaluator agrees" in row.reason) == (status, status == "unverified")
