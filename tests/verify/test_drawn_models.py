"""Small models of many designs, drawn by seed. No planted fault is `ok`, and no honest backend is `wrong`."""

import copy
import gc
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from harness import Workload
from harness.models import inputs as model_inputs
from harness.verify.reference import sizes_between
from tests.in_process import take_turn

SEEDS = range(int(os.environ.get("DRAWN_MODELS", 24)))
WIDTH = 12
SENTINELS = (-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf)


def padding_mask(draw, batch, length):
    """Return a mask that is true for real steps. A row may have no padding, or padding on the left or the right."""
    lengths = torch.tensor([length if draw.random() < 0.4 else draw.randint(2, length) for _ in range(batch)])
    mask = torch.arange(length) < lengths[:, None]
    return mask.flip(1) if draw.random() < 0.3 else mask


class Attention(nn.Module):
    def __init__(self, draw, batch):
        super().__init__()
        length, words = draw.choice((5, 12)), draw.choice((30, 3000))
        self.words, self.types = nn.Embedding(words, WIDTH), nn.Embedding(2, WIDTH)
        self.qkv, self.low = nn.Linear(WIDTH, 3 * WIDTH), draw.choice(SENTINELS[:3])
        mask = padding_mask(draw, batch, length).to(draw.choice((torch.bool, torch.long, torch.float32)))
        self.example = torch.randint(words // 3, (batch, length)), torch.zeros(batch, length, dtype=torch.long), mask

    def forward(self, ids, types, mask):
        q, k, v = self.qkv(self.words(ids) + self.types(types)).chunk(3, -1)
        scores = q @ k.mT / 4 + (1 - mask[:, None].float()) * self.low
        return nn.functional.gelu(scores.softmax(-1) @ v).mean(1)


class Recurrent(nn.Module):
    def __init__(self, draw, batch):
        super().__init__()
        self.rnn = draw.choice((nn.GRU, nn.LSTM))(6, WIDTH, batch_first=True)
        self.example = torch.randn(batch, 9, 6), torch.tensor([draw.randint(3, 9) for _ in range(batch)])

    def forward(self, x, lengths):
        return (self.rnn(x)[0] * (torch.arange(9) < lengths[:, None])[..., None]).sum(1)


class MaskedScores(nn.Module):
    def __init__(self, draw, batch):
        super().__init__()
        self.head, self.low, self.added = nn.Linear(16, 2 * WIDTH), draw.choice(SENTINELS), draw.random() < 0.3
        allowed = torch.rand(batch, 2 * WIDTH) < draw.choice((0.15, 0.7))
        allowed[:, 3] = True
        self.example = torch.randn(batch, 16), allowed

    def forward(self, x, allowed):
        scores = self.head(x)
        if self.added:
            return scores + torch.zeros_like(scores).masked_fill(~allowed, self.low)
        return scores.masked_fill(~allowed, self.low)


class Table(nn.Module):
    """A branch that takes rows of measurements and counts, categories with their own embeddings, and a flag."""

    def __init__(self, draw, batch):
        super().__init__()
        self.numbers, self.first, self.second = nn.Linear(4, WIDTH), nn.Embedding(4, WIDTH), nn.Embedding(90, WIDTH)
        self.after = draw.choice((torch.relu, torch.tanh, torch.sigmoid, nn.Identity()))
        rows = torch.rand(batch, 4) + 0.5
        rows[:, ::2] = (rows[:, ::2] * 5).round()
        categories = torch.stack([torch.randint(2, (batch,)), torch.randint(20, 30, (batch,))], 1)
        self.example = rows, categories, torch.rand(batch) < 0.5

    def forward(self, rows, categories, switch):
        features = self.numbers(rows / 5) + self.first(categories[:, 0]) + self.second(categories[:, 1])
        return self.after(torch.where(switch[:, None], features, -features) / 2)


class ImageBranch(nn.Module):
    def __init__(self, draw, batch):
        super().__init__()
        self.conv, self.after = nn.Conv2d(3, 4, 3), draw.choice((nn.ReLU(), nn.SiLU(), nn.Hardswish()))
        self.example = (torch.randint(draw.choice((40, 256)), (batch, 3, 7, 8), dtype=torch.uint8),)

    def forward(self, image):
        return self.after(self.conv(image.float() / 64 - 0.3)).flatten(1)


class Drawn(nn.Module):
    """A model of branches with separate inputs and results of very different sizes, which may be concatenated."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw = random.Random(seed)
        batch = draw.choice((1, 2, 20))
        branch_classes = draw.sample((Attention, Recurrent, MaskedScores, Table, ImageBranch), draw.randint(1, 3))
        self.branches = nn.ModuleList(branch_class(draw, batch) for branch_class in branch_classes)
        self.sizes = [
            1.0 if branch_class is MaskedScores else draw.choice((1e-8, 1.0, 1.0, 1e4, 1e9))
            for branch_class in branch_classes
        ]
        self.joined = draw.random() < 0.6
        self.example = tuple(tensor for branch in self.branches for tensor in branch.example)

    def new_inputs(self):
        """Return other valid inputs, with new floats and with each other tensor's values in a new order."""

        def redrawn(tensor):
            if tensor.is_floating_point() and tensor.frac().all():
                return torch.randn_like(tensor)
            if tensor.is_floating_point() and tensor.frac().any():
                return tensor.where(tensor.frac() == 0, torch.rand_like(tensor) + 0.5)
            if tensor.shape[-1] > 4 and tensor.ndim > 1:
                return tensor[..., torch.randperm(tensor.shape[-1])]
            return tensor[torch.randperm(len(tensor))]

        return [redrawn(tensor) for tensor in self.example]

    def forward(self, *inputs):
        parts, start = [], 0
        for branch, size in zip(self.branches, self.sizes, strict=True):
            parts.append(branch(*inputs[start : start + len(branch.example)]) * size)
            start += len(branch.example)
        return torch.cat(parts, 1) if self.joined else tuple(parts)


def in_an_output(position, change):
    """Return a function that plants `change` in a branch's output. A mask's fill values are left as they are."""

    def plant(module):
        module.branches[position].register_forward_hook(lambda *args: args[-1].where(args[-1] < -100, change(args[-1])))
        return module

    return plant


def in_an_input(position, change):
    def plant(module):
        example = module.example[position]
        return lambda *inputs: module(*inputs[:position], change(inputs[position], example), *inputs[position + 1 :])

    return plant


def one_value_off(values):
    largest = values.where(values > -100, 0).abs()
    return values * (1 + 0.01 * (largest == largest.max()))


def faults_of(module):
    changes = {"zeroed": torch.zeros_like, "0.1% high": lambda y: 1.001 * y, "one value off": one_value_off}
    for position, branch in enumerate(module.branches):
        for name, change in changes.items():
            yield f"{type(branch).__name__} {name}", in_an_output(position, change)
    for position, example in enumerate(module.example):
        yield f"input {position} built in", in_an_input(position, lambda _, example: example)
        if example.dtype in (torch.long, torch.uint8) and example.ndim > 1 and 1 < example.max() < 200:
            yield f"input {position} clipped", in_an_input(position, lambda x, example: x.clamp(max=example.max()))


def in_float64(module):
    """Return a correct backend that rounds in other places than eager does."""
    wide = copy.deepcopy(module).double()

    def call(*inputs):
        output = wide(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs))
        return torch.utils._pytree.tree_map(torch.Tensor.float, output)

    for image_branch in (branch for branch in wide.branches if isinstance(branch, ImageBranch)):
        image_branch.conv.register_forward_pre_hook(lambda _, args: args[0].double())
    return call


def drawn_model(backends_for, seed):
    module = Drawn(seed).eval()
    return module, backends_for(Workload(module=module, inputs=module.example))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_planted_fault_is_wrong_and_honest_arithmetic_is_ok(backends_for, seed):
    module, load_backend = drawn_model(backends_for, seed)
    for honest in (lambda module: module, in_float64):
        row = load_backend(honest).verify().verdict
        assert row.status == "ok", row.reason
    statuses = {name: load_backend(plant).verify().verdict.status for name, plant in faults_of(module)}
    assert statuses == dict.fromkeys(statuses, "wrong")


def status_after_timing(loaded):
    verification = loaded.verify()
    if verification.verdict.status != "ok":
        return verification.verdict.status
    take_turn(loaded, 8, compared=[2, 5], batches=range(8) if verification.mix else ())
    rechecked = loaded.recheck()
    assert rechecked.calls_compared == 2
    return rechecked.fault.status if rechecked.fault else "ok"


def only_when(applies, seed):
    """Return a function that makes one branch's output 0.1% too high in the calls for which `applies` is true."""

    def plant(module):
        faulty = in_an_output(seed % len(module.branches), lambda y: 1.001 * y)(copy.deepcopy(module))
        return lambda *inputs: (faulty if applies(inputs) else module)(*inputs)

    return plant


def with_examples(backends_for, tmp_path, seed, count):
    """Return `count` batches of new inputs for a drawn model, and a function that loads a backend with them as data."""
    module = Drawn(seed).eval()
    workload = Workload(module=module, inputs=module.example)
    batches = [module.new_inputs() for _ in range(count)]
    columns = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
    np.savez(tmp_path / "data.npz", **dict(zip(model_inputs.input_names(workload), columns, strict=True)))
    return batches, backends_for(workload, data=str(tmp_path / "data.npz"))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_fault_on_one_example_in_hundreds_is_wrong(backends_for, tmp_path, seed):
    batches, load_backend = with_examples(backends_for, tmp_path, seed, 200)
    verdict = load_backend(in_float64).verify().verdict
    assert (verdict.status, verdict.examples_compared) == ("ok", 200 * len(batches[0][0])), verdict.reason
    rare = random.Random(seed).choice(batches)
    on_that_example = only_when(lambda inputs: all(map(torch.equal, inputs, rare)), seed)
    assert load_backend(on_that_example).verify().verdict.status == "wrong"


@pytest.mark.parametrize("seed", SEEDS[1::3])
def test_a_fault_at_one_size_inside_a_range_is_wrong(backends_for, seed):
    module = Drawn(seed).eval()
    own = tuple(tuple(tensor.shape) for tensor in module.example)
    listed = (own, tuple((64, *shape[1:]) for shape in own))
    load_backend = backends_for(Workload(module=module, inputs=module.example), shapes=listed, dynamic=True)
    assert load_backend(in_float64).verify().verdict.status == "ok"
    batch = random.Random(seed).choice(sizes_between.candidates(listed, own, ()))[0][0]
    verdict = load_backend(only_when(lambda inputs: len(inputs[0]) == batch, seed)).verify().verdict
    assert (verdict.status, f"shape [{batch}" in verdict.reason) == ("wrong", True)


@pytest.mark.parametrize("seed", SEEDS[2::3])
def test_a_fault_that_only_timed_calls_have_is_wrong(backends_for, seed):
    _, load_backend = drawn_model(backends_for, seed)
    assert status_after_timing(load_backend(in_float64)) == "ok"
    assert status_after_timing(load_backend(only_when(lambda _: not gc.isenabled(), seed))) == "wrong"


class WithSteadyOutput(Drawn):
    """A drawn model with a further output, whose value is 1 plus `share` times something that depends on the input."""

    def __init__(self, seed, share):
        super().__init__(seed)
        self.share = share

    def forward(self, *inputs):
        first = self.branches[0](*inputs[: len(self.branches[0].example)])
        return super().forward(*inputs), 1 + self.share * first.clamp(min=-10).tanh()


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_fault_in_an_output_that_barely_varies_is_never_ok(backends_for, seed):
    module = WithSteadyOutput(seed, share=10 ** -random.Random(seed).uniform(2, 8)).eval()
    load_backend = backends_for(Workload(module=module, inputs=module.example))
    assert load_backend(in_float64).verify().verdict.status != "wrong"
    for factor in (0, -1, 1.1):
        faulty = load_backend(lambda module, factor=factor: setattr(module, "share", factor * module.share) or module)
        assert faulty.verify().verdict.status != "ok"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_real_runtimes_are_ok(backends_for, tmp_path, seed):
    _, load_backend = with_examples(backends_for, tmp_path, seed, 100) if seed % 4 else drawn_model(backends_for, seed)
    statuses = {name: status_after_timing(load_backend(name)) for name in ("onnxruntime", "openvino", "torchscript")}
    assert statuses == dict.fromkeys(statuses, "ok")
