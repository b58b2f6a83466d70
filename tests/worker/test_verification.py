"""Reference and contestant together, in this process, on models and backends that set traps."""

import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from harness import Backend, Settings, Workload
from harness.backends.eager import TorchRunnable
from harness.sources import fingerprint, snapshot
from harness.sources.spec import ModelSpec
from harness.worker import fresh, intake, oracle
from harness.worker.contestant import Contestant
from harness.worker.job import Job


class Net(nn.Module):
    def __init__(self, after=lambda y: y, before=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.before, self.after = nn.Linear(16, 20), before, after

    def forward(self, x):
        return self.after(self.layer(self.before(x)))


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(module, wrap=lambda module: module, example=None, postprocess=None):
        class Wrapped(Backend):
            version = None

            def load(self, source, settings, folder):
                return TorchRunnable(wrap(source.module), "cpu", torch.no_grad)

        inputs = (torch.randn(30, 16) if example is None else example,)
        monkeypatch.setattr("harness.sources.loading.load", lambda _: workload)
        workload = Workload(module=module, inputs=inputs, postprocess=postprocess)
        job = Job(ModelSpec("net"), Settings(device="cpu", threads=torch.get_num_threads()), tmp_path)
        intake.take_in(job)
        oracle.compute(job, tmp_path)
        return Contestant(job, Wrapped(), job.fresh_workload(), tmp_path, tmp_path, lambda stage: None)

    return enter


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
    ],
    ids=["writes its input", "nested", "nan", "tiny", "complex", "training mode"],
)
def test_an_honest_backend_is_ok(enter, module):
    contestant = enter(module)
    assert contestant.verify()["row"]["status"] == "ok"
    assert len(contestant.stopwatch.turn(0, 3)) == 3
    assert contestant.recheck() is None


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
def test_a_lying_backend_is_wrong(enter, wrap, example):
    assert enter(Net(), wrap, example).verify()["row"]["status"] == "wrong"


def test_a_backend_may_reuse_its_output_buffer(enter):
    buffer = torch.empty(30, 20)
    assert enter(Net(), lambda m: lambda x: [buffer.copy_(m(x))]).verify()["row"]["status"] == "ok"


@pytest.mark.parametrize(("fault", "status"), [(0, "ok"), (1e-3, "wrong")])
def test_a_sigmoid_may_be_right_only_to_a_rounding_at_one(enter, fault, status):
    def through_tanh(module):
        return lambda x: (0.5 + 0.5 * ((2 * module.layer(x) - 7 + fault) / 2).tanh()).sqrt()

    module = Net(lambda y: (2 * y - 7).sigmoid().sqrt())
    assert enter(module, through_tanh).verify()["row"]["status"] == status


def test_another_choice_among_ties_is_ok(enter):
    def from_the_right(module):
        return lambda x: 19 - module.layer(x).clamp(max=-0.1).flip(1).argmax(1)

    module = Net(lambda y: y.clamp(max=-0.1).argmax(1))
    assert enter(module, from_the_right).verify()["row"]["status"] == "ok"


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Net(before=torch.zeros_like), "same for every valid input"),
        (Net(lambda y: y + torch.rand_like(y)), "disagrees with itself"),
        (Net(lambda y: (y + 1e5) - 1e5), "far from the reference"),
    ],
)
def test_agreement_that_proves_nothing_is_unverified(enter, module, reason):
    row = enter(module).verify()["row"]
    assert row["status"] == "unverified"
    assert reason in row["reason"]


def test_a_model_without_float64_says_so(enter):
    verified = enter(Net(before=lambda x: x.float()), one_value_off).verify()
    assert verified["row"]["status"] == "wrong"
    assert "reference is eager in float32" in verified["notes"][0]


def test_an_input_on_which_float64_branches_is_replaced(enter):
    module = Net(before=lambda x: x if x[0, 0] + 1e-10 > x[0, 0] or x[0, 0] != 1 else -x)
    example = torch.randn(30, 16)
    example[0, 0] = 1
    verified = enter(module, example=example).verify()
    assert verified["row"]["status"] == "ok"
    assert verified["row"]["error_budget"] < 1e-4
    assert "stand in" in verified["notes"][0]


def detect(threshold):
    def postprocess(rows):
        rows = rows[rows[:, 4] > threshold]
        boxes = torch.cat([rows[:, :2], rows[:, :2] + 1 + rows[:, 2:4].abs()], 1)
        return [{"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 5:].argmax(1)}]

    return postprocess


def test_a_detector_is_compared_box_by_box(enter):
    honest = enter(Net(), postprocess=detect(0)).verify()["row"]
    assert honest["status"] == "ok"
    assert honest["boxes_compared"] > 10
    lossy = enter(Net(), lambda m: lambda x: m(x) - 9 * (torch.arange(20) == 4), postprocess=detect(0)).verify()["row"]
    assert f"{honest['boxes_compared']} boxes are missing" in lossy["reason"]


def test_two_empty_lists_of_boxes_prove_nothing(enter):
    honest = enter(Net(), postprocess=detect(99)).verify()
    assert (honest["row"]["status"], honest["row"]["boxes_compared"]) == ("ok", 0)
    assert "no boxes were compared" in honest["notes"][0]
    assert enter(Net(), one_value_off, postprocess=detect(99)).verify()["row"]["status"] == "wrong"


def test_fresh_inputs_stay_valid():
    example = [torch.rand(9, 9), torch.randint(5, (9, 9)), torch.rand(9, 9).round(), torch.ones(9, 9).tril().log()]
    variations = fresh.variations(example)
    for chances, indices, mask, _ in (next(variations) for _ in range(4)):
        assert 0 <= chances.min() <= chances.max() <= 1
        assert not chances.equal(example[0])
        assert set(indices.unique().tolist()) <= set(range(5))
        assert set(mask.unique().tolist()) == {0, 1}


def test_the_fingerprint_sees_weights_attributes_and_closures():
    def made(gain=1, slope=0.1, bias=0.0):
        module = nn.Sequential(Net(lambda y: y * gain), nn.LeakyReLU(slope))
        module[0].layer.bias.data[3] += bias
        return fingerprint.of_values(module)

    assert len({made(), made(), made(gain=2), made(slope=0.2), made(bias=1e-6)}) == 4


def test_a_model_that_cannot_be_pickled_keeps_its_weights(tmp_path, monkeypatch):
    def build(_):
        module = nn.Linear(3, 3)
        module.lock = threading.Lock()
        return Workload(module=module, inputs=(torch.randn(3),))

    monkeypatch.setattr("harness.sources.loading.load", build)
    snapshot.save(first := build(None), tmp_path / "copy")
    again = snapshot.restore(ModelSpec("net"), tmp_path / "copy", "cpu")
    assert again.module(*again.inputs).equal(first.module(*first.inputs))
