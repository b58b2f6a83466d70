"""Test that every example is compared with eager, and that a difference counts only if float64 confirms it."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

from harness import Workload
from harness.backends.eager import Eager
from harness.core.errors import ErrorReport
from harness.models.inputs import input_names
from harness.verify.reference.stored import Reference
from tests.in_process import take_turn

ROWS = np.random.default_rng(0).normal(size=(60, 16)).astype("float32")
ROWS[37, :2] = 200, 500


def first_two():
    layer = nn.Linear(16, 2, bias=False)
    layer.weight.data = torch.eye(2, 16)
    return layer.eval()


def clipping(module):
    return lambda x: module(x.clamp(-100, 100))


@pytest.fixture
def on_rows(backends_for, tmp_path):
    def on_rows(module, rows=ROWS, labels=False, batch=1, **spec):
        file = tmp_path / "data.npz"
        workload = Workload(module=module, inputs=(torch.randn(batch, 16),))
        columns = {input_names(workload)[0]: rows} | ({"label": rows[:, :2].argmax(1)} if labels else {})
        np.savez(file, **columns)
        return backends_for(workload, data=str(file), labels=str(file) if labels else None, **spec)

    return on_rows


@pytest.mark.parametrize("room", [None, "_MAX_INPUT_BYTES", "_MAX_OUTPUT_BYTES"])
def test_a_fault_on_one_example_is_wrong_and_named(on_rows, monkeypatch, room):
    if room:
        monkeypatch.setattr(f"harness.verify.further.stored.{room}", 2000)
        monkeypatch.setattr("harness.verify.further.choosing._MIX_BATCHES", (3, 3))
    load_backend = on_rows(first_two(), labels=True)
    honest = load_backend(lambda module: module).verify().verdict
    assert (honest.status, honest.examples_compared, honest.accuracy.value) == ("ok", 60, 1)
    verdict = load_backend(clipping).verify().verdict
    assert (verdict.status, verdict.accuracy.value) == ("wrong", pytest.approx(59 / 60))
    assert verdict.reason.startswith("On data.npz[37], output is 100")
    assert verdict.public_reason.startswith("On your data, ")
    assert Reference.read(verdict.wrong_reference).inputs(verdict.wrong_input)[0].equal(torch.tensor(ROWS[37:38]))


def test_examples_that_only_fill_a_batch_are_not_counted(on_rows):
    verification = on_rows(first_two(), batch=8)(lambda module: module).verify()
    assert (verification.verdict.examples_compared, sorted(verification.mix)) == (60, [4] + [8] * 7)


def test_eager_is_scored_on_the_calls_that_the_reference_stage_made(on_rows):
    loaded = on_rows(first_two(), labels=True)(Eager())
    seen = []
    loaded._runnable._function.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].max().item()))
    verdict = loaded.verify().verdict
    assert (verdict.status, verdict.examples_compared, verdict.accuracy.examples, 500 in seen) == ("ok", 60, 60, False)


def test_an_error_on_one_example_names_it(on_rows):
    def fragile(module):
        return lambda x: module(x) if x.max() < 400 else x.view(7)

    with pytest.raises(RuntimeError) as raised:
        on_rows(first_two())(fragile).verify()
    report = ErrorReport.of(raised.value)
    assert report.reason.startswith("On data.npz[37], it raised RuntimeError: shape")
    assert report.public_reason == "On your data, it raised RuntimeError."


class Picky(nn.Linear):
    def forward(self, x):
        assert x.max() < 400
        return super().forward(x)


def test_an_example_that_the_model_itself_rejects_is_left_out_by_name(on_rows):
    verdict = on_rows(Picky(16, 4).eval())(lambda module: module).verify().verdict
    assert (verdict.status, verdict.examples_compared) == ("ok", 59)
    assert [note for note in verdict.notes if "data.npz[37]" in note.text and "data.npz" not in note.public]


class Likeliest(nn.Module):
    def forward(self, x):
        return x.argmax(1), 2 * x


def test_a_tie_on_one_example_may_be_broken_the_other_way(on_rows):
    rows = ROWS.copy()
    rows[20, [3, 9]] = 7

    def last_of_ties(module):
        return lambda x: (15 - x.flip(1).argmax(1), 2 * x)

    verdict = on_rows(Likeliest().eval(), rows)(last_of_ties).verify().verdict
    assert (verdict.status, verdict.examples_compared) == ("ok", 60)


def test_a_single_output_near_zero_raises_no_alarm_among_many_examples(on_rows):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1, bias=False)).eval()

    def in_another_order(module):
        return lambda x: (module[:2](x) * module[2].weight).flip(1).cumsum(1)[:, -1:]

    rows = np.random.default_rng(1).normal(size=(1500, 16)).astype("float32")
    verdict = on_rows(module, rows)(in_another_order).verify().verdict
    assert (verdict.status, verdict.examples_compared > 1480) == ("ok", True), verdict.reason


def test_a_backend_that_changes_pytorch_cannot_vouch_for_itself(on_rows, monkeypatch):
    linear = nn.functional.linear

    def patching(module):
        monkeypatch.setattr(nn.functional, "linear", lambda x, *rest: linear(x.clamp(-100, 100), *rest))
        return module

    verdict = on_rows(first_two())(patching).verify().verdict
    assert (verdict.status, verdict.reason.startswith("On data.npz[37]")) == ("unverified", True)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(1, 16))

    def forward(self, x):
        self.state = 0.5 * self.state + x
        return self.state.clone()


def test_a_model_with_state_gets_all_examples_in_order(on_rows):
    load_backend = on_rows(Running().eval())
    honest = load_backend(lambda module: module).verify().verdict
    assert (honest.status, honest.examples_compared) == ("ok", 60)
    assert load_backend(clipping).verify().verdict.status == "unverified"


@pytest.mark.parametrize("batch", [1, 4, 32])
def test_every_variation_is_tried_however_few_inputs_get_a_float64_answer(backends_for, monkeypatch, batch):
    monkeypatch.setattr("tests.in_process.INPUTS", 2)
    load_backend = backends_for(Workload(module=nn.ReLU().eval(), inputs=(torch.rand(batch, 3, 9, 9),)))
    verdict = load_backend(lambda module: nn.ReLU6()).verify().verdict
    assert (verdict.status, "enlarged" in verdict.reason) == ("wrong", True)


def test_a_backend_that_reuses_its_answer_for_a_near_input_is_wrong(load_backend):
    def reusing(module):
        seen = []

        def call(x):
            if not any((x - old).norm() < 0.02 * old.norm() for old, _ in seen):
                seen.append((x.clone(), module(x)))
            return min(seen, key=lambda pair: (x - pair[0]).norm())[1]

        return call

    verdict = load_backend(nn.Linear(16, 4).eval(), reusing).verify().verdict
    assert (verdict.status, "very near the example" in verdict.reason) == ("wrong", True)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def in_whole_windows(module):
    return lambda x: module(nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 8)))


@pytest.mark.parametrize(("conditions", "status"), [((), "wrong"), (["shapes[0][1] % 8 == 0"], "ok")])
def test_sizes_inside_a_range_are_tried_unless_the_export_excludes_them(backends_for, conditions, status):
    workload = Workload(module=Mean().eval(), inputs=(torch.randn(1, 16, 20) + 1,))
    load_backend = backends_for(workload, shapes=(((1, 16, 20),), ((1, 256, 20),)), dynamic=True)
    lengths = set()
    loaded = load_backend(lambda module: lambda x: lengths.add(x.shape[1]) or in_whole_windows(module)(x))
    assert loaded.verify(conditions).verdict.status == status
    assert not conditions or len(lengths - {16, 256}) >= 4


def test_a_row_that_a_task_judges_is_compared_in_timed_calls_and_inside_its_range(backends_for, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(Mean(), nn.Linear(20, 10)).eval()
    np.savez(tmp_path / "data.npz", input=5 * np.random.default_rng(0).normal(size=(400, 16, 20)).astype("float32"))
    load_backend = backends_for(
        Workload(module=module, inputs=(torch.randn(1, 16, 20),)),
        precision="int8",
        task="classification",
        data=str(tmp_path / "data.npz"),
        shapes=(((1, 16, 20),), ((1, 64, 20),)),
        dynamic=True,
    )
    verdict = load_backend(in_whole_windows).verify().verdict
    assert (verdict.status, "inside the range" in verdict.reason) == ("unverified", True)
    for factor, fault in ((1, None), (-1, "wrong")):
        loaded = load_backend(lambda module, factor=factor: lambda x: module(x) * (1 if gc.isenabled() else factor))
        assert loaded.verify().verdict.status == "ok"
        take_turn(loaded, 4, compared=[1], batches=range(4))
        assert getattr(loaded.recheck().fault, "status", None) == fault
