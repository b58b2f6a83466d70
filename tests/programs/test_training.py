"""A training step: which loss it has, what is compared, which faults are caught, and how it is timed."""

import copy
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from harness import BadInput, Workload
from harness.core.model_spec import ModelSpec
from harness.models.load_context import LoadContext
from harness.models.restoring import fresh_workload
from harness.programs.training import losses
from tests.conformance import tiny_models
from tests.in_process import take_turn


def network():
    """The first bias has no gradient but for rounding, since a batch norm follows it."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(8, 8, 3), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 5))


@pytest.fixture
def training(backends_for):
    def training(module=None, precision="fp32", **fields):
        images = torch.randn(4, 3, 10, 10, generator=torch.Generator().manual_seed(1))
        workload = Workload(module=module or network(), inputs=(images,), **fields)
        return backends_for(
            losses.with_loss(workload, LoadContext(ModelSpec("net"))), precision=precision, task="train"
        )

    return training


def layers_of(module):
    return next(part for part in module.modules() if isinstance(part, losses.WithLoss)).network


def halved_gradient(module):
    layers_of(module)[4].weight.register_hook(lambda gradient: gradient / 2)
    return module


def missing_gradient(module):
    layers_of(module)[1].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", None))
    return module


def running_mean_left(module):
    def forward(images):
        norm = layers_of(module)[1]
        before = norm.running_mean.clone()
        loss = module(images)
        norm.running_mean = before
        return loss

    return forward


def updated_twice(module):
    def update(bias):
        bias.data -= 0.01 * bias.grad

    layers_of(module)[7].bias.register_post_accumulate_grad_hook(update)
    return module


def stale_weights(module):
    """Compute with the weights that it was compiled with, as freezing would, and pass the gradients on."""
    frozen = {name: weight.detach().clone() for name, weight in module.named_parameters()}

    def forward(images):
        weights = {name: weight - weight.detach() + frozen[name] for name, weight in module.named_parameters()}
        return torch.func.functional_call(module, weights, images)

    return forward


def without_dropout(module):
    layers_of(module)[3].p = 0.0
    return module


def test_each_planted_fault_is_caught_by_name(training):
    load = training()
    right = load("eager").verify().verdict
    assert (right.status, "3 steps, the gradients (8), buffers (3)" in right.notes[-1].text) == ("ok", True)
    assert load("eager:channels-last").verify().verdict.status == "ok"
    expected = {
        halved_gradient: ("4.weight", "step 1, the gradient of 4.weight is off by 5.0e-01"),
        missing_gradient: ("1.bias", "the gradient of 1.bias is missing"),
        running_mean_left: ("1.running_mean", "1.running_mean is not updated"),
        updated_twice: ("7.bias", "the update of 7.bias is off by 1.0e+00"),
        stale_weights: ("4.weight", "in step 2"),
        copy.deepcopy: ("7.bias", "is missing or zero. In all, 7 gradients"),
        without_dropout: (None, "On "),
    }
    for fault, (name, words) in expected.items():
        verdict = load(fault).verify().verdict
        assert (verdict.status, words in verdict.reason) == ("wrong", True), verdict.reason
        assert verdict.wrong_tensor == name or fault is stale_weights


@pytest.mark.parametrize(
    "fields",
    [
        {"optimizer": partial(torch.optim.AdamW, lr=1e-3), "loss": lambda scores: scores.square().mean()},
        {"precision": "amp"},
    ],
)
def test_another_optimiser_and_autocast_are_judged_too(training, fields):
    smooth = network()
    smooth[2], smooth[5] = nn.GELU(), nn.AvgPool2d(2)
    smooth[0].bias = None
    load = training(smooth, **fields)
    verdicts = [load(backend).verify().verdict for backend in ("eager:channels-last", halved_gradient)]
    assert [verdict.status for verdict in verdicts] == ["ok", "wrong"], verdicts[0].reason


def test_adam_may_move_a_weight_whose_gradient_is_only_rounding(training):
    verdict = training(optimizer=torch.optim.Adam)("eager:channels-last").verify().verdict
    assert verdict.status == "ok", verdict.reason


def test_a_backend_that_draws_its_own_random_numbers_is_wrong_only_beyond_what_they_explain(training):
    def own_numbers(module):
        return lambda images: (torch.rand(3), module(images))[1]

    load = training()
    verdict = load(own_numbers).verify().verdict
    assert (verdict.status, "Other random numbers" in verdict.reason) == ("unverified", True)
    assert load(lambda module: lambda images: own_numbers(module)(images) + 10).verify().verdict.status == "wrong"


def test_every_timed_step_starts_from_the_same_weights_and_a_late_fault_is_found(training):
    starts = []
    late = []

    def recording(module):
        layers = layers_of(module)
        layers[4].weight.register_hook(lambda gradient: gradient / 2 if late else gradient)
        layers.register_forward_pre_hook(lambda *_: starts.append(torch.cat([layers[7].bias, layers[1].running_mean])))
        return module

    loaded = training()(recording)
    assert loaded.verify().verdict.status == "ok"
    first = starts[0]
    starts.clear()
    calls = take_turn(loaded, 3)
    assert len(starts) >= 3 and all(map(first.equal, starts))
    phases = loaded._program.phases_ns(3)
    assert all(
        min(earlier) > 0 and sum(earlier) < duration for earlier, (_, duration) in zip(phases, calls, strict=True)
    )
    assert loaded.recheck().fault is None
    late.append(True)
    assert loaded.recheck().fault.wrong_tensor == "4.weight"


class Warming(nn.Linear):
    calls = 0

    def forward(self, images):
        self.calls += 1
        return super().forward(images) * self.calls


def test_state_that_cannot_be_restored_is_unverified(training):
    verdict = training(Warming(10, 2))("eager").verify().verdict
    assert (verdict.status, "register that state" in verdict.reason) == ("unverified", True)


def test_the_projection_stays_far_from_zero_and_its_offset_has_no_gradient():
    torch.manual_seed(0)
    projection, outputs = losses.Projection(), torch.randn(200, 500, requires_grad=True)
    assert min(map(projection, outputs)) > 1
    (gradient,) = torch.autograd.grad(projection(outputs[0]), outputs)
    torch.testing.assert_close(gradient[0], projection.weights[:500] / 500**0.5)


STEP = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.optimiser = torch.optim.SGD(self.parameters(), 0.1)

    def forward(self, x):
        {}

def build():
    return Net(){}, torch.randn(3, 4)
"""
OWN_STEP = (
    "with torch.enable_grad(): (loss := self.layer(x).sum()).backward(); self.optimiser.step(); return loss.detach()"
)


@pytest.mark.parametrize(
    ("body", "mode", "task", "message"),
    [
        (OWN_STEP, ".eval()", None, "updates its own weights.*--task train"),
        (OWN_STEP, "", "train", "updates its own weights.*leaves the backward pass"),
        ("(loss := self.layer(x).sum()).backward(); return loss", ".eval()", None, "only with gradients.*--task train"),
        ("return {'loss': self.layer(x).sum()}", "", None, "training mode and returns a loss; give --task train"),
        ("return self.layer(x).sum().detach()", "", "train", "its loss has no gradient"),
        ("return self.layer(x)", ".requires_grad_(False)", "train", "nothing to train"),
    ],
)
def test_a_model_that_cannot_be_checked_as_it_is_meant_is_refused(load_job, sandbox, body, mode, task, message):
    with pytest.raises(BadInput, match=message):
        load_job(sandbox.write("step.py", STEP.format(body, mode)), **({"task": task} if task else {}))


def test_a_module_that_returns_its_loss_is_used_as_it_is(load_job, sandbox):
    model = sandbox.write("step.py", STEP.format("return self.layer(x).sum() if self.training else None", ".eval()"))
    job, info = load_job(model, task="train")
    workload = fresh_workload(job)
    assert workload.module(*workload.inputs) == workload.module.network.layer(*workload.inputs).sum()
    assert (info.remarks, info.notes, job.program.kind) == ([], [], "training")


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    [
        "GPT2LMHeadModel",
        "BartForConditionalGeneration",
        "BertForSequenceClassification",
        "BertForTokenClassification",
        "BertForQuestionAnswering",
        "DetrForObjectDetection",
        "torchvision:ssdlite320_mobilenet_v3_large",
    ],
)
def test_a_librarys_model_uses_its_own_loss(load_job, tmp_path, architecture):
    flags = {"weights": "synthetic"} if ":" in architecture else {}
    if architecture.startswith("Detr"):
        model, flags = f"hf:{tiny_models.detector(tmp_path / 'model')}", {"size": "64x64"}
    else:
        model = architecture if flags else f"hf:{tiny_models.of_text(tmp_path / 'model', architecture)}"
    assert (
        "Its loss is its library's own, for made-up targets."
        in load_job(model, task="train", batch=2, **flags)[1].remarks
    )


MODEL = """
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()

def build():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 16), Gate(), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(16, 3)), torch.randn(12, 8)
"""
DETACHING = """
def compile(module, example_inputs):
    for layer in module.modules():
        if type(layer).__name__ == "Gate":
            layer.forward = lambda x: x * x.sigmoid().detach()
    return module
"""


@pytest.mark.slow
def test_inductor_is_verified_and_timed_and_others_only_infer(sandbox):
    arguments = sandbox.write("net.py", MODEL), "--task=train", "--quick", "--recipe=plain"
    _, rows = sandbox.race("run", *arguments, backends=["inductor", "onnxruntime"])
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "unavailable"]
    assert "only infers" in rows["net", "onnxruntime"]["reason"]
    row = rows["net", "inductor"]
    assert (row["program"], row["task"], "/train" in row["case"]) == ("training", "train", True)
    assert all(0 < row[phase] < row["latency_ms"] for phase in ("forward_ms", "backward_ms", "update_ms"))
    assert "nothing to save" in sandbox.call("save", "latest", "net", "inductor", "kept", status=2)[1]


@pytest.mark.slow
def test_explain_names_the_layer_whose_backward_pass_is_wrong(sandbox):
    arguments = sandbox.write("net.py", MODEL), "--task=train", "--inputs=3"
    run, rows = sandbox.race("explain", *arguments, backends=[sandbox.write("detaching.py", DETACHING)])
    row = rows["net", "detaching"]
    assert (row["status"], "the gradient of 3." in row["reason"]) == ("wrong", True)
    assert (row["culprit"], row["operator"]) == ("4", "Gate"), json.loads((run / row["diagnosis"]).read_text())
    ran = subprocess.run([sys.executable, "repro.py"], cwd=run / row["repro"], capture_output=True, text=True)
    assert (ran.returncode, "the gradient of input 0 is off" in ran.stdout) == (1, True)
