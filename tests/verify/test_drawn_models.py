"""Small models of many designs, drawn by seed. No planted fault is `ok`, and no honest backend is `wrong`."""

import copy
import os
import random

import pytest
import torch
from torch import nn

from harness import Workload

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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_real_runtimes_are_ok(backends_for, seed):
    _, load_backend = drawn_model(backends_for, seed)
    rows = {name: load_backend(name).verify().verdict for name in ("onnxruntime", "openvino", "torchscript")}
    assert {name: row.reason for name, row in rows.items() if row.status != "ok"} == {}
