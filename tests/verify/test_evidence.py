"""Check that an `ok` rests on enough evidence, and that a valid difference is not counted against a backend."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import roi_align

from harness import Workload


class Of(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def row_of(load_backend, wrap=lambda module: module):
    return load_backend(wrap).verify().verdict


def statuses(load_backend, *wraps):
    return [row_of(load_backend, wrap).status for wrap in (lambda module: module, *wraps)]


@pytest.mark.parametrize("low", [-20.0, -1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("share", [0.1, 0.7])
def test_a_masks_value_hides_nothing(backends_for, low, share):
    def scaled(gain):
        return lambda module: lambda x, allowed: (gain * module.head(x)).masked_fill(~allowed, low)

    policy = Of(lambda self, x, allowed: self.head(x).masked_fill(~allowed, low), head=nn.Linear(32, 64))
    load_backend = backends_for(Workload(module=policy, inputs=(torch.randn(4, 32), torch.rand(4, 64) < share)))
    assert statuses(load_backend, scaled(0), scaled(-1), scaled(1.0001)) == ["ok", "wrong", "wrong", "wrong"]


def test_a_masks_value_makes_no_ties_of_ordinary_scores(backends_for):
    def choice(sign):
        return lambda module, x, allowed: (sign * module.head(x)).masked_fill(~allowed, -1e9).argmax(1)

    example = torch.randn(4, 32), (torch.arange(64) < 6).expand(4, 64).clone()
    load_backend = backends_for(Workload(module=Of(choice(1), head=nn.Linear(32, 64)), inputs=example))
    row = row_of(load_backend, lambda module: lambda *inputs: choice(-1)(module, *inputs))
    assert (row.status, row.reason.startswith("On the example")) == ("wrong", True)


@pytest.mark.parametrize("count", [1, 3000])
def test_huge_neighbours_hide_nothing(backends_for, count):
    def joined(gain):
        return lambda module, x: torch.cat([module.huge(x) * 1e8, module.small(x) * gain], 1)

    module = Of(joined(1), huge=nn.Linear(16, count), small=nn.Linear(16, 1))
    load_backend = backends_for(Workload(module=module, inputs=(torch.randn(1, 16),)))
    assert statuses(load_backend, lambda module: lambda x: joined(1.001)(module, x)) == ["ok", "wrong"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.long, torch.bool])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.torchscript
def test_a_mask_of_ones_gets_zeros(backends_for, dtype):
    def attend(self, x, mask):
        scores = x @ self.key(x).mT / 4
        if (mask == 0).any():
            scores = scores.masked_fill(mask[:, None] == 0, -1e9)
        return scores.softmax(-1) @ x

    example = torch.randn(2, 12, 16), torch.ones(2, 12, dtype=dtype)
    load_backend = backends_for(Workload(module=Of(attend, key=nn.Linear(16, 16)), inputs=example))
    assert statuses(load_backend, "torchscript") == ["ok", "wrong"]


def test_a_left_padded_mask_and_whole_fields_vary(backends_for):
    example = torch.randn(1, 16), (torch.arange(16) >= 4).float()[None], torch.tensor([[35.0, 1.82, 0.0, 0.4]])
    load_backend = backends_for(
        Workload(module=Of(lambda _, x, mask, row: ((x * mask).sum(1), row.square())), inputs=example)
    )

    def field_built_in(field):
        return lambda module: lambda x, mask, row: module(x, mask, row.where(torch.arange(4) != field, example[2]))

    built_in = lambda module: lambda x, _, row: module(x, example[1], row)  # noqa: E731
    assert statuses(load_backend, built_in, field_built_in(0), field_built_in(2)) == ["ok", "wrong", "wrong", "wrong"]


@pytest.mark.parametrize("offset", [0, 2])
def test_indices_range_over_the_whole_table(backends_for, offset):
    module = Of(lambda self, ids: self.words(ids + offset), words=nn.Embedding(40_000, 2))
    load_backend = backends_for(Workload(module=module, inputs=(torch.randint(50, (2, 12)),)))
    assert statuses(load_backend, lambda module: lambda ids: module(ids.clamp(max=39_998 - offset))) == ["ok", "wrong"]


class Picky(nn.Module):
    def forward(self, x, key, row, table):
        assert key.tolist() == [3, 1, 2] and row[0, 0] == 7
        return x * key + row + torch.from_numpy(table)


def test_what_cannot_be_varied_is_named_and_the_rest_is_still_judged(backends_for):
    example = torch.randn(4, 3), torch.tensor([3, 1, 2]), torch.tensor([[7.0, 0.5, 1.5]]), np.ones(3, np.float32)
    load_backend = backends_for(Workload(module=Picky().eval(), inputs=example))
    row = row_of(load_backend)
    assert (row.status, "for key, row[..., 0], table, so" in row.reason) == ("unverified", True)
    assert row_of(load_backend, lambda module: lambda _, *rest: module(example[0], *rest)).status == "wrong"


def test_an_index_with_one_valid_value_is_covered(backends_for):
    def pooled(self, image, regions, types):
        return roi_align(image, regions, 2, sampling_ratio=2), self.types(types)

    regions = torch.tensor([[0, 1.5, 1.2, 5.5, 6.1], [0, 0.3, 2.5, 4.4, 7.2]])
    example = torch.randn(1, 2, 8, 8), regions, torch.zeros(1, 12, dtype=torch.long)
    row = row_of(backends_for(Workload(module=Of(pooled, types=nn.Embedding(1, 3)), inputs=example)))
    assert row.status == "ok", row.reason


def test_an_example_that_is_hard_to_compute_is_still_judged(backends_for):
    example = torch.randn(30, 16)
    module = Of(
        lambda self, x: self.head((x + 1e4) - 1e4 if x.float().sub(example).abs().max() < 1e-3 else x),
        head=nn.Linear(16, 4),
    )
    load_backend = backends_for(Workload(module=module, inputs=(example,)))
    row = row_of(load_backend)
    assert (row.status, row.reason.startswith("On the example, eager itself")) == ("unverified", True)
    assert row_of(load_backend, lambda module: lambda x: module(x) * (not x.equal(example))).status == "wrong"


@pytest.mark.filterwarnings("ignore")
def test_padded_places_of_a_stock_encoder_are_unspecified_and_real_tokens_are_not(backends_for):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    kwargs = {"src": torch.randn(2, 12, 16), "src_key_padding_mask": torch.arange(12) >= torch.tensor([[12], [7]])}
    load_backend = backends_for(Workload(module=encoder, inputs=(), kwargs=kwargs))
    verified = load_backend("onnxruntime").verify()
    assert (verified.verdict.status, "leaves unspecified" in verified.verdict.notes[0].text) == ("ok", True)
    last_real = torch.zeros(2, 12, 1).index_put_((torch.tensor(1), torch.tensor(6)), torch.tensor(1e-3))
    assert row_of(load_backend, lambda module: lambda **kwargs: module(**kwargs) + last_real).status == "wrong"


def half_written(_, x):
    result = torch.empty(4, 8)
    result[:2] = x[:2]
    return result


def scattered(_, x):
    return torch.zeros(4, 3).to(x).scatter(1, torch.tensor([[0, 1, 1]]).expand(4, 3), x[:, :3] + torch.arange(3))


def put(_, x):
    result = torch.zeros(2, 8).to(x)
    result[torch.tensor([0, 1, 1])] = x[:3]
    return result


def attended(_, x):
    mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=mask)[0, 0]


@pytest.mark.parametrize(
    ("function", "open_place", "fixed_place"),
    [(half_written, (3, 0), (0, 0)), (scattered, (0, 1), (0, 0)), (put, (1, 0), (0, 0)), (attended, (0, 0), (1, 0))],
)
def test_what_eager_leaves_open_is_not_held_against_a_backend(backends_for, function, open_place, fixed_place):
    def off_at(place):
        return lambda module: lambda x: module(x).index_put_(tuple(map(torch.tensor, place)), torch.tensor(77.0))

    load_backend = backends_for(Workload(module=Of(function), inputs=(torch.randn(4, 8),)))
    assert statuses(load_backend, off_at(open_place), off_at(fixed_place)) == ["ok", "ok", "wrong"]


@pytest.mark.parametrize(
    "function",
    [lambda x: x.topk(3, sorted=False)[0], lambda x: torch.linalg.eigh(x @ x.T)[1], lambda x: x * torch.nan],
    ids=["unsorted", "eigenvectors", "NaN"],
)
def test_an_output_of_which_nothing_can_be_judged_is_named(backends_for, function):
    row = row_of(backends_for(Workload(module=Of(lambda _, x: (2 * x, function(x))), inputs=(torch.randn(4, 9),))))
    assert (row.status, "all of output[1]" in row.reason) == ("unverified", True)


@pytest.mark.parametrize("length", [400, 256])
@pytest.mark.filterwarnings("ignore")
def test_rounding_in_a_fourier_transform_is_no_fault(backends_for, length):
    centres = torch.linspace(5, length // 2 - 5, 20)[:, None]
    bank, window = (1 - (torch.arange(length // 2 + 1) - centres).abs() / 10).clamp(min=0), torch.hann_window(length)

    def log_mel(self, sound):
        power = torch.stft(sound, length, 160, window=self.window, return_complex=True).abs() ** 2
        return (self.bank @ power).clamp(min=1e-10).log10()

    module = Of(log_mel)
    module.register_buffer("bank", bank)
    module.register_buffer("window", window)
    load_backend = backends_for(Workload(module=module, inputs=(0.1 * torch.randn(1, 3200),)))
    assert statuses(load_backend, "onnxruntime", lambda module: lambda x: module(1.002 * x)) == ["ok", "ok", "wrong"]


@pytest.mark.filterwarnings("ignore")
def test_complex_inputs_reach_a_file_as_pairs(backends_for):
    module = Of(lambda self, spectrum: spectrum * self.gain(spectrum.abs()).sigmoid(), gain=nn.Linear(17, 17))
    load_backend = backends_for(Workload(module=module, inputs=(torch.randn(2, 6, 17, dtype=torch.complex64),)))
    assert statuses(load_backend, "onnxruntime", "openvino") == ["ok"] * 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_branch_written_with_cond_gets_a_verdict(backends_for):
    module = Of(lambda _, x: torch.cond(x.mean() > 0, torch.sin, torch.cos, (x,)))
    load_backend = backends_for(Workload(module=module, inputs=(torch.randn(4, 9),)))
    assert statuses(load_backend, lambda _: torch.sin) == ["ok", "wrong"]
