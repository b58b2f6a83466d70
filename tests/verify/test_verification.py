"""Build a reference and verify a backend in this process, on models and backends that are easy to misjudge."""

import copy
import math
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torchvision.ops import nms

from harness import Workload
from harness.backends.eager import EagerChannelsLast
from harness.core.model_spec import ModelSpec
from harness.models import fingerprint, snapshot
from tests.in_process import take_turn


class Net(nn.Module):
    def __init__(self, after=lambda y: y, before=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.before, self.after = nn.Linear(16, 20), before, after

    def forward(self, x):
        return self.after(self.layer(self.before(x)))


@dataclass
class Pair:
    first: torch.Tensor
    rest: dict


@pytest.mark.parametrize(
    "module",
    [
        Net(before=lambda x: x.mul_(2)),
        Net(lambda y: Pair(y, {"count": (y > 0).sum().item(), "none": None, "kept": [y[y > 0]]})),
        Net(lambda y: y.log()),
        Net(lambda y: y * 1e-30),
        Net(lambda y: torch.fft.rfft(y)),
        Net(nn.Dropout()),
        Net(lambda y: (300 * y).exp()),
        Net(lambda y: y.sum()),
        Net(before=lambda x: x.float()),
        Net(lambda y: y @ torch.eye(20, dtype=torch.float32)),
    ],
    ids=[
        "writes its input",
        "nested",
        "nan",
        "tiny",
        "complex",
        "training mode",
        "overflow",
        "scalar",
        "cast",
        "constant",
    ],
)
def test_an_honest_backend_is_ok(load_backend, module):
    loaded = load_backend(module)
    assert loaded.verify().verdict.status == "ok"
    assert len(take_turn(loaded, 3)) == 3
    assert (loaded.new_compilations(), loaded.recheck().fault) == (0, None)


def stale(module):
    answers = []
    return lambda x: answers[0] if answers else answers.append(module(x)) or answers[0]


def one_value_off(module):
    return lambda x: module(x).index_put_((torch.tensor(29), torch.tensor(0)), torch.tensor(1e-3), accumulate=True)


@pytest.mark.parametrize(
    "wrap",
    [
        stale,
        one_value_off,
        lambda m: lambda x: m(x).half().float(),
        lambda m: lambda x: m(x)[1:],
        lambda m: lambda x: None,
    ],
    ids=["stale", "one value", "half precision", "short", "nothing"],
)
@pytest.mark.parametrize("example", [None, torch.zeros(30, 16)], ids=["random", "blank"])
def test_a_lying_backend_is_wrong(load_backend, wrap, example):
    assert load_backend(Net(), wrap, example).verify().verdict.status == "wrong"


def test_a_backend_may_reuse_its_output_buffer(load_backend):
    buffer = torch.empty(30, 20)
    assert load_backend(Net(), lambda m: lambda x: [buffer.copy_(m(x))]).verify().verdict.status == "ok"


@pytest.mark.parametrize(("fault", "status"), [(0, "ok"), (1e-3, "wrong")])
def test_a_sigmoid_may_be_right_only_to_a_rounding_at_one(load_backend, fault, status):
    def through_tanh(module):
        return lambda x: (0.5 + 0.5 * ((2 * module.layer(x) - 7 + fault) / 2).tanh()).sqrt()

    module = Net(lambda y: (2 * y - 7).sigmoid().sqrt())
    assert load_backend(module, through_tanh).verify().verdict.status == status


@pytest.mark.parametrize(("times", "status"), [(8, "ok"), (30, "wrong")])
def test_the_allowance_for_sigmoids_takes_nothing_from_the_budget(load_backend, times, status):
    def with_more_of_eagers_error(module):
        exact = copy.deepcopy(module).double()
        return lambda x: (exact(x.double()) + times * (module(x) - exact(x.double()))).float()

    module = Net(lambda y: (y / 100).sigmoid() - 0.5)
    assert load_backend(module, with_more_of_eagers_error).verify().verdict.status == status


@pytest.mark.parametrize(("gain", "status"), [(1, "ok"), (1.001, "wrong")])
def test_a_long_sum_may_be_added_up_in_order(load_backend, gain, status):
    def in_order(module):
        return lambda x: gain * torch.tensor(module.layer(x).square().numpy().cumsum()[-1])

    assert (
        load_backend(Net(lambda y: y.square().sum()), in_order, torch.randn(9000, 16)).verify().verdict.status == status
    )


def test_another_choice_among_ties_is_ok(load_backend):
    def from_the_right(module):
        return lambda x: 19 - module.layer(x).clamp(max=-0.1).flip(1).argmax(1)

    module = Net(lambda y: y.clamp(max=-0.1).argmax(1))
    assert load_backend(module, from_the_right).verify().verdict.status == "ok"


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Net(before=torch.zeros_like), "same for every valid input"),
        (Net(lambda y: y + torch.rand_like(y)), "disagrees with itself"),
        (Net(lambda y: (y + 1e5) - 1e5), "far from the reference"),
    ],
)
def test_agreement_that_proves_nothing_is_unverified(load_backend, module, reason):
    row = load_backend(module).verify().verdict
    assert row.status == "unverified"
    assert reason in row.reason


def only_float32(x):
    assert x.dtype == torch.float32
    return x


def test_a_model_without_float64_says_so(load_backend):
    verified = load_backend(Net(before=only_float32), one_value_off).verify()
    assert verified.verdict.status == "wrong"
    assert "reference is eager in float32" in verified.verdict.notes[0].text


def test_where_float64_branches_on_the_example_eager_is_its_reference(load_backend):
    module = Net(before=lambda x: -x if x[0, 0] + 1e-10 == 1 else x)
    example = torch.randn(30, 16)
    example[0, 0] = 1
    verified = load_backend(module, example=example).verify()
    assert verified.verdict.status == "ok"
    assert verified.verdict.error_budget < 1e-4
    assert "another branch" in verified.verdict.notes[0].text
    assert (
        load_backend(module, lambda m: lambda x: m(x) * (not x.equal(example)), example).verify().verdict.status
        == "wrong"
    )


def detect(threshold):
    def postprocess(rows):
        rows = rows[rows[:, 4] > threshold]
        boxes = torch.cat([rows[:, :2], rows[:, :2] + 1 + rows[:, 2:4].abs()], 1)
        return [{"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 5:].argmax(1)}]

    return postprocess


def test_a_detector_is_compared_box_by_box(load_backend):
    honest = load_backend(Net(), postprocess=detect(0)).verify().verdict
    assert honest.status == "ok"
    assert honest.boxes.compared > 10
    lossy = (
        load_backend(Net(), lambda m: lambda x: m(x) - 9 * (torch.arange(20) == 4), postprocess=detect(0))
        .verify()
        .verdict
    )
    assert lossy.boxes.missing >= 0.8 * honest.boxes.compared
    assert f"{lossy.boxes.missing} missing" in lossy.reason


def test_two_empty_lists_of_boxes_prove_nothing(load_backend):
    honest = load_backend(Net(), postprocess=detect(999)).verify()
    assert (honest.verdict.status, honest.verdict.boxes.compared) == ("ok", 0)
    assert "no boxes were compared" in honest.verdict.notes[0].text
    assert load_backend(Net(), one_value_off, postprocess=detect(999)).verify().verdict.status == "wrong"


def clamped(module):
    return lambda x: module(x.clamp(-6, 6))


def rectified(module):
    return lambda x: module(x.abs())


def traced(module):
    return lambda x: module.layer(x)


@pytest.mark.parametrize(
    ("module", "wrap", "example"),
    [
        (Net(), clamped, torch.rand(30, 16)),
        (Net(), clamped, torch.zeros(30, 16)),
        (Net(), rectified, torch.rand(30, 16)),
        (Net(), rectified, torch.ones(30, 16)),
        (Net(before=lambda x: x if x.mean() > -0.5 else -x), traced, torch.zeros(30, 16)),
        (Net(before=lambda x: x if x.mean() < 0.5 else -x), traced, torch.linspace(-1, 1, 480).view(30, 16)),
        (Net(before=lambda x: x if x.std() > 0.2 else -x), traced, torch.linspace(-1, 1, 480).view(30, 16)),
        (nn.Embedding(5, 8), stale, torch.zeros(2, 12, dtype=torch.long)),
        (nn.Embedding(50, 8), stale, torch.arange(12)[None]),
        (Net(before=lambda x: x * 1.0), stale, torch.ones(30, 16, dtype=torch.bool)),
        (Net(before=lambda x: x / 255), stale, torch.zeros(30, 16, dtype=torch.uint8)),
    ],
)
def test_a_fault_that_the_example_hides_is_found(load_backend, module, wrap, example):
    assert load_backend(module, example=example).verify().verdict.status == "ok"
    row = load_backend(module, wrap, example).verify().verdict
    assert row.status == "wrong"
    assert row.reason.startswith("On generated input")


@pytest.mark.parametrize(
    ("module", "wrap"),
    [
        (Net(before=torch.log), lambda m: lambda x: m(x.abs())),
        (Net(before=lambda x: (x * 255).to(torch.uint8) / 255), lambda m: lambda x: m(x.clamp(0, 1))),
    ],
    ids=["logarithm", "cast to bytes"],
)
def test_inputs_outside_the_models_domain_are_not_used(load_backend, module, wrap):
    verified = load_backend(module, wrap, torch.rand(30, 16) * 0.9 + 0.05).verify()
    assert (verified.verdict.status, verified.inputs_compared) == ("ok", 8)


def after(count, fault):
    def wrap(module):
        calls = []
        return lambda x: calls.append(module(x)) or (fault(calls) if len(calls) > count else calls[-1])

    return wrap


def test_a_backend_that_goes_wrong_later_is_found(load_backend, monkeypatch):
    monkeypatch.setattr("harness.worker.loaded_backend._REPEATS_S", math.inf)
    row = load_backend(Net(), after(100, lambda calls: calls[-1] * 1.01)).verify().verdict
    assert row.status == "wrong"
    assert "call 101" in row.reason


def test_an_answer_that_goes_stale_during_timing_is_found(load_backend):
    loaded = load_backend(Net(), after(200, lambda calls: calls[0]))
    assert loaded.verify().verdict.status == "ok"
    take_turn(loaded, 200, compared=[150])
    assert "In a timed call" in loaded.recheck().fault.reason


class Smoother(Net):
    def __init__(self, keep=0.5):
        super().__init__()
        self.keep = keep
        self.register_buffer("memory", torch.zeros(30, 20))

    def forward(self, x):
        return self.layer(x) + self.memory.add_(self.layer(x) * self.keep)


def forgetful(module):
    return lambda x: copy.deepcopy(module)(x)


def warmed(module):
    module(torch.ones(30, 16))
    return module


@pytest.mark.parametrize("keep", [0.5, 1e-4])
@pytest.mark.parametrize(("wrap", "status"), [(copy.deepcopy, "ok"), (forgetful, "wrong"), (warmed, "unverified")])
def test_a_backend_must_update_state_as_eager_does(load_backend, keep, wrap, status):
    loaded = load_backend(Smoother(keep), wrap)
    verified = loaded.verify()
    assert verified.verdict.status == status
    assert "keeps state" in verified.verdict.notes[0].text
    assert loaded.recheck().fault is None


@pytest.mark.parametrize("views", [False, True])
def test_eager_stays_in_step_when_a_model_with_state_fails_on_channels_last(load_backend, views):
    class Counter(nn.Conv2d):
        calls = 0

        def forward(self, x):
            self.calls += 1
            y = super().forward(x) * self.calls
            return y.view(len(y), -1) if views else y

    verified = load_backend(Counter(3, 4, 1).eval(), EagerChannelsLast(), torch.randn(2, 3, 5, 5)).verify()
    assert verified.verdict.status == "ok"
    notes = " ".join(note.text for note in verified.verdict.notes)
    assert "keeps state" in notes
    assert ("channels first" in notes) == views


def test_the_steady_outputs_of_a_random_model_are_still_checked(load_backend):
    module = Net(lambda y: (y + torch.rand_like(y), y))
    assert "Only output[1] could be checked" in load_backend(module).verify().verdict.reason
    assert load_backend(module, lambda m: lambda x: (m(x)[0], m(x)[1] + 0.01)).verify().verdict.status == "wrong"


@pytest.mark.parametrize(("gain", "status"), [(1, "unverified"), (2, "wrong")])
def test_leaving_out_a_cast_to_half_is_not_called_wrong(load_backend, gain, status):
    verified = load_backend(Net(before=lambda x: x.half().float()), lambda m: lambda x: gain * m.layer(x)).verify()
    assert verified.verdict.status == status
    assert "casts to float16" in verified.verdict.notes[0].text


@pytest.mark.parametrize(("tolerance", "status"), [(None, "wrong"), (1e-2, "ok"), (1e-5, "wrong")])
def test_a_tolerance_replaces_the_budget(load_backend, tolerance, status):
    row = load_backend(Net(), lambda m: lambda x: m(x).half().float(), tolerance=tolerance).verify().verdict
    assert row.status == status
    assert tolerance in (None, row.error_budget)


def best_cells(scores, y, flip=False):
    indices = 19 - scores.flip(1).sort(descending=True, stable=True)[1][:, :3] if flip else scores.topk(3)[1]
    return indices // 5, y.gather(1, indices)


@pytest.mark.parametrize(("shift", "status"), [(0, "ok"), (0.01, "wrong")])
def test_what_follows_from_a_tie_is_excused(load_backend, shift, status):
    module = Net(lambda y: best_cells(y.clamp(max=0.2), y))
    wrap = lambda m: lambda x: best_cells(m.layer(x).clamp(max=0.2), m.layer(x) + shift, flip=True)  # noqa: E731
    verified = load_backend(module, wrap).verify()
    assert verified.verdict.status == status
    assert "differ only by a tie" in verified.verdict.notes[0].text


def suppress(y, order=slice(None), iou=0.3, shift=0):
    boxes = torch.cat([y[:, :2].tanh(), y[:, :2].tanh() + 1], 1)[order]
    scores = y[:, 2].sign()[order]
    kept = nms(boxes, scores, iou)
    return boxes[kept] + shift, scores[kept]


@pytest.mark.parametrize(
    ("how", "passes"), [({"order": torch.arange(29, -1, -1)}, True), ({"iou": 0.9}, False), ({"shift": 0.5}, False)]
)
def test_ties_in_nms_may_fall_another_way_but_excuse_nothing_else(load_backend, how, passes):
    row = load_backend(Net(suppress), lambda m: lambda x: suppress(m.layer(x), **how)).verify().verdict
    assert (row.status == "ok") == passes


def test_a_value_on_a_threshold_may_fall_either_side(load_backend):
    example = torch.randn(30, 16, generator=torch.Generator().manual_seed(0))
    edge = Net().layer(example)[3, 3].item()
    module = Net(lambda y: (y > edge - 3e-7, y[y > edge - 3e-7]))
    for lean, status in ((1e-6, "ok"), (0.1, "wrong")):
        wrap = lambda m, lean=lean: lambda x: (m.layer(x) > edge + lean, m.layer(x)[m.layer(x) > edge + lean])  # noqa: E731
        assert load_backend(module, wrap, example).verify().verdict.status == status


def test_the_fingerprint_sees_weights_attributes_and_closures():
    def fingerprint_of(gain=1, slope=0.1, bias=0.0):
        module = nn.Sequential(Net(lambda y: y * gain), nn.LeakyReLU(slope))
        module[0].layer.bias.data[3] += bias
        return fingerprint.of_values(module)

    assert (
        len(
            {
                fingerprint_of(),
                fingerprint_of(),
                fingerprint_of(gain=2),
                fingerprint_of(slope=0.2),
                fingerprint_of(bias=1e-6),
            }
        )
        == 4
    )


def linear_with_a_lock(_):
    module = nn.Linear(3, 3)
    module.lock = threading.Lock()
    return Workload(module=module, inputs=(torch.randn(3),))


def test_a_model_that_cannot_be_pickled_keeps_its_weights(tmp_path):
    snapshot.save(first := linear_with_a_lock(None), tmp_path / "copy", linear_with_a_lock)
    again = snapshot.restore(ModelSpec("net"), tmp_path / "copy", "cpu")
    assert again.module(*again.inputs).equal(first.module(*first.inputs))


def test_a_wrong_verdict_has_the_index_of_the_input_that_shows_it(load_backend):
    example = torch.linspace(-1, 1, 480).view(30, 16)
    loaded = load_backend(nn.Identity(), lambda module: lambda x: x if x.equal(example) else x + 1, example)
    verdict = loaded.verify().verdict
    assert (verdict.status, verdict.wrong_input) == ("wrong", 1)
    assert load_backend(nn.Identity(), example=example).verify().verdict.wrong_input is None
