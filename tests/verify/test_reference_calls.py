"""Each step by which `ModelPair` arrives at an input's answer and error budget, on a model that needs the step."""

import doctest
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.core.notes import Note
from harness.verify.reference import reference_calls
from harness.verify.reference.reference_calls import ModelPair
from harness.verify.tensors import FLOOR, TensorDiff, tensor_diff
from harness.worker import load_model

X = torch.tensor([0.7, -1.3])


class Function(nn.Module):
    """A module that calls a function, and records each input that it gets."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.seen = []

    def forward(self, x):
        self.seen.append(x)
        return self.function(x)


@pytest.fixture
def job_for(tmp_path, monkeypatch):
    def job_for(function, x, precision="fp32"):
        workload = Workload(module=Function(function).eval(), inputs=(x,))
        monkeypatch.setattr("harness.programs.loading.load", lambda _: workload)
        settings = Settings(device="cpu", threads=torch.get_num_threads(), precision=precision)
        job = Job(ModelSpec("net", origin="script"), settings, tmp_path, False)
        return replace(job, program=load_model.load(job, None).program)

    return job_for


def sample_of(pair, x):
    return pair.evaluate(Note("On the example"), [x], out_of_range=False)


@pytest.fixture
def evaluate(job_for):
    return lambda function, x: sample_of(ModelPair(job_for(function, x)), x)


def test_the_docstring_has_a_true_example_and_names_tests_that_exist(evaluate):
    results = doctest.testmod(reference_calls, extraglobs={"evaluate": evaluate})
    assert results.attempted > results.failed == 0
    assert set(re.findall(r"test_\w+$", reference_calls.__doc__, re.MULTILINE)) <= globals().keys()


def test_the_answer_is_computed_in_float64(evaluate):
    sample = evaluate(lambda x: x / 3, X)
    assert sample.answer["output"].values.tolist() == (X.double() / 3).tolist() != sample.eager["output"].tolist()


def test_the_reference_leaves_out_a_cast_to_a_narrower_float(job_for):
    pair = ModelPair(job_for(lambda x: x.half().float(), X))
    assert sample_of(pair, X).answer["output"].values.tolist() == X.tolist()
    assert "casts to float16 and float32" in pair.notes["casts"].text


def test_a_float32_constant_does_not_stop_float64(evaluate):
    identity = torch.eye(2)
    assert evaluate(lambda x: (x / 3) @ identity, X).answer["output"].values.tolist() == (X.double() / 3).tolist()


def test_a_tensor_that_the_model_creates_is_float64(evaluate):
    sample = evaluate(lambda x: x + torch.tensor([0.1]), X)
    assert sample.answer["output"].values.tolist() == (X.double() + 0.1).tolist()


@pytest.mark.parametrize(("value", "defined"), [(255.5, True), (256.5, False), (-1.5, False)])
def test_a_cast_that_overflows_an_integer_has_no_defined_answer(evaluate, value, defined):
    assert evaluate(lambda x: x.to(torch.uint8), torch.tensor([value])).defined == defined


@pytest.mark.parametrize(("origin", "batches"), [("builtin", [1, 1]), ("script", [2])])
def test_only_a_built_in_model_is_run_one_image_at_a_time(job_for, origin, batches):
    job = job_for(lambda x: (2 * x, torch.arange(3)), X)
    pair = ModelPair(replace(job, spec=replace(job.spec, origin=origin)))
    pair._reference.module.seen.clear()
    answer = sample_of(pair, X).answer
    assert [len(x) for x in pair._reference.module.seen] == batches
    assert [output.values.tolist() for output in answer.values()] == [(2 * X).tolist(), [0, 1, 2]]


def third_in_float32(x):
    assert x.dtype == torch.float32, "no doubles"
    return x / 3


def test_a_model_that_fails_in_float64_gets_a_float32_reference(job_for):
    pair = ModelPair(job_for(third_in_float32, X))
    assert sample_of(pair, X).answer["output"].values.tolist() == (X / 3).tolist()
    note = pair.notes["reference"]
    assert ("no doubles" in note.text, "no doubles" in note.redacted) == (True, False)


def test_a_failure_on_a_later_input_does_not_change_the_reference(job_for):
    pair = ModelPair(job_for(lambda x: x if x[0] > 0 else third_in_float32(x), X))
    sample_of(pair, X)
    with pytest.raises(AssertionError, match="no doubles"):
        sample_of(pair, -X)
    assert pair.in_float64


def test_a_value_beyond_float32_has_infinity_as_its_answer(evaluate):
    sample = evaluate(lambda x: x * 1e30 * 1e30, X)
    assert (sample.answer["output"].values.tolist(), sample.eager_agrees) == ([np.inf, -np.inf], True)


@pytest.mark.parametrize(
    ("function", "x"),
    [(lambda x: x[:1] - x[1:], [1000.5, 999.5]), (lambda x: x[None] @ torch.tensor([[1.0], [-1.0]]), [1001.0, 1000.0])],
    ids=["the input is perturbed", "the product is perturbed"],
)
def test_terms_that_cancel_raise_the_sensitivity(evaluate, function, x):
    sample = evaluate(function, torch.tensor(x))
    assert sample.eager["output"].item() == 1  # Eager is exact, so only the perturbed runs can show the cancellation.
    assert 100 < sample.answer["output"].sensitivity.item() < 10_000


def test_a_model_may_reject_a_perturbed_input(evaluate):
    def normalised(x):
        assert abs(x.sum() - 1) < 1e-6
        return x

    sample = evaluate(normalised, torch.tensor([0.25, 0.75]))
    assert sample.answer["output"].sensitivity.tolist() == [0.5, 0.5]  # the median magnitude


def test_a_subclass_chooses_what_is_perturbed_and_nudged(job_for):
    class Shifting(ModelPair):
        def __init__(self, job):
            super().__init__(job)
            self.nudged_workload = replace(self.eager, module=lambda x: x + 1)
            self.perturbed_workloads = [replace(self.eager, module=lambda x: x + 5 * self.limits.step)] * 2

        def adjust_sensitivity(self, values, sensitivity):
            return 2 * sensitivity

    x = torch.tensor([1.0])
    sample = sample_of(Shifting(job_for(lambda x: x, x)), x)
    assert sample.answer["output"].sensitivity.item() == pytest.approx(10, rel=1e-3)
    assert sample.nudged[0]["output"].item() == 2


def test_memory_that_is_never_written_is_unspecified(evaluate):
    def half_written(x):
        result = x.new_empty(4)
        result[:2] = x
        return result

    assert evaluate(half_written, X).answer["output"].unspecified.tolist() == [False, False, True, True]


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)

    def forward(self, x):
        return self.encoder(x, src_key_padding_mask=torch.arange(6) >= torch.tensor([[6], [4]]))


@pytest.mark.parametrize("in_float64", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_only_the_padded_tokens_of_an_encoder_are_unspecified(job_for, in_float64):
    x = torch.randn(2, 6, 16, generator=torch.Generator().manual_seed(0))
    pair = ModelPair(job_for(PaddedEncoder(), x))
    if not in_float64:
        pair._fall_back_to_float32(RuntimeError())
    unspecified = sample_of(pair, x).answer["output"].unspecified
    assert unspecified.any(-1).tolist() == [[False] * 6, [False] * 4 + [True] * 2]


def test_a_model_may_rely_on_the_result_that_eager_gives(evaluate):
    def last_write(x):
        result = x.new_zeros(1).scatter(0, torch.tensor([0, 0]), x)
        assert result == x[1]
        return result

    assert evaluate(last_write, X).answer["output"].unspecified is None


def test_a_value_that_follows_from_a_tie_is_marked(evaluate):
    sample = evaluate(lambda x: 10 + x.argmax(1), torch.tensor([[1.0, 1.0], [1.0, 2.0]]))
    assert sample.answer["output"].tie_dependent.tolist() == [True, False]


def test_an_index_may_pick_an_equal_value(evaluate):
    answer = evaluate(lambda x: x.argmax(1), torch.tensor([[1.0, 1.0, 0.0]])).answer["output"]
    assert replace(tensor_diff(answer, np.array([1])), detail="") == TensorDiff(error=0, excused=0)
    assert tensor_diff(answer, np.array([2])).error == 1


def test_a_model_may_rely_on_the_way_that_eager_breaks_a_tie(evaluate):
    def first_of_equals(x):
        index = x.argmax()
        assert index == 0
        return 10 + index

    assert evaluate(first_of_equals, torch.ones(2)).answer["output"].tie_dependent is None


def test_a_nudge_shows_an_error_that_eager_lacks_by_luck(evaluate):
    sample = evaluate(lambda x: x - 0.5, torch.tensor([0.5 + 2**-10]))
    assert sample.eager["output"] == sample.answer["output"].values == 2**-10
    assert sample.budgets["output"] == 10 * 2**-24 / 2**-9 > FLOOR  # The nudge is 2 ** -24, and the scale 2 ** -9.


def test_a_model_of_tokens_is_nudged_in_its_embeddings(evaluate):
    table = torch.tensor([[0.5 + 2**-10]])
    sample = evaluate(lambda tokens: nn.functional.embedding(tokens, table) - 0.5, torch.tensor([0]))
    assert sample.eager["output"] == sample.answer["output"].values == 2**-10
    assert sample.budgets["output"] == 10 * 2**-24 / 2**-9


@pytest.mark.parametrize(
    ("function", "input_size", "nudges"),
    [
        (lambda x: x[:63], 20_001, 3),
        (lambda x: x[:64], 20_000, 3),
        (lambda x: x[:64], 20_001, 0),
        (lambda x: (x, x[:0], x[:2].long()), 20_001, 0),
        (third_in_float32, 20_001, 1),
    ],
    ids=["small output", "small input", "both large", "empty and integer outputs", "no float64"],
)
def test_the_number_of_nudges_depends_on_the_sizes_and_on_float64(evaluate, function, input_size, nudges):
    assert len(evaluate(function, torch.full((input_size,), 0.5)).nudged) == nudges


def test_a_nudge_moves_every_float_but_the_small_whole_numbers(evaluate):
    x = torch.tensor([0.7, 3.0, 2.0**20 - 1, 2.0**20])
    nudged = evaluate(lambda x: x, x).nudged[0]["output"]
    assert np.abs(nudged.view(np.int32) - x.numpy().view(np.int32)).tolist() == [1, 0, 0, 1]


def test_each_copy_of_a_model_with_state_is_called_once(job_for):
    x = torch.ones(2)
    pair = ModelPair(job_for(lambda x: (x / 3, x.argmax(), x.topk(2, sorted=False)[0]), x), once=True)
    calls = [pair.eager.module.seen, pair._reference.module.seen]
    for seen in calls:
        seen.clear()
    sample_of(pair, x)
    assert list(map(len, calls)) == [1, 1]


def negated_if_first_is(value):
    """Return a function whose condition holds at `value` in float32, and not in float64."""
    return lambda x: -x if x[0] + 1e-10 == value else x


def test_eager_is_the_answer_where_float64_takes_another_branch(job_for):
    x = torch.tensor([1.0, 0.7])
    pair = ModelPair(job_for(negated_if_first_is(1), x))
    sample = pair.against_eager(sample_of(pair, x))
    assert (sample.answer["output"].values.tolist(), sample.eager_agrees) == ((-x).tolist(), True)


def test_a_large_rounding_error_is_not_taken_for_another_branch(job_for):
    pair = ModelPair(job_for(lambda x: (x + 1e5) - 1e5, X))
    sample = sample_of(pair, X)
    assert not sample.eager_agrees
    assert pair.against_eager(sample) is sample


def test_the_ceiling_rises_only_for_a_model_that_amplifies_every_rounding(job_for):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))

    def agrees(function):
        pair = ModelPair(job_for(function, x))
        sample = sample_of(pair, x)
        assert not sample.eager_agrees
        return pair.with_own_ceiling(sample).eager_agrees

    def shared_bias(offset):
        """Return attention whose keys share a large bias, which the softmax cancels."""
        return lambda x: ((x + offset) @ x.T).softmax(0).T @ x

    assert agrees(shared_bias(3e3))
    assert not agrees(shared_bias(1e6))  # Eager is too far off for any ceiling.
    assert not agrees(lambda x: (x + 1e4) - 1e4)  # Noise in the input moves this output less than its own rounding.


def test_eager_is_not_the_answer_if_a_nudge_changes_its_branch(job_for):
    x = torch.tensor([0.5, 0.7])
    pair = ModelPair(job_for(negated_if_first_is(0.5), x))
    sample = sample_of(pair, x)
    assert sample.budgets["output"] > 1
    assert pair.against_eager(sample) is sample


@pytest.mark.parametrize(("precision", "has_allowance"), [("fp32", True), ("bf16", False)])
def test_a_sigmoid_gets_an_allowance_in_fp32_only(job_for, precision, has_allowance):
    pair = ModelPair(job_for(lambda x: x.sigmoid(), X, precision))
    [sample] = pair.with_allowance([sample_of(pair, X)])
    assert (sample.answer["output"].allowance is not None) == has_allowance


def test_the_phase_of_a_fourier_transform_gets_an_allowance(job_for):
    x = torch.randn(400, generator=torch.Generator().manual_seed(0))
    pair = ModelPair(job_for(lambda x: torch.fft.rfft(x).angle(), x))
    [sample] = pair.with_allowance([sample_of(pair, x)])
    assert np.median(sample.answer["output"].allowance) > 1e-4  # 2π * 400 roundings are 3e-4.


def test_a_distance_of_zero_does_not_raise_the_error_budget(job_for):
    points = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    sample = sample_of(ModelPair(job_for(lambda x: torch.cdist(x, x), points)), points)
    assert sample.eager["output"].diagonal().max() > 1e-4
    assert sample.eager_agrees
    assert np.median(sample.answer["output"].allowance) < 1e-5
