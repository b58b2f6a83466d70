"""At int8, each task passes a small error, and catches the faults that it is about."""

import collections
import json
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from harness import BadInput, Workload
from harness.backends.eager import Eager
from harness.models import split
from harness.verify.tasks.regression import Regression


class Encoder(nn.Module):
    """An encoder whose features share a large offset, so all embeddings have a cosine above 0.97, as BERT's may."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 32)

    def forward(self, input_ids, attention_mask):
        return self.words(input_ids) + 5 + 0 * attention_mask[..., None]


@pytest.fixture
def judge(backends_for, tmp_path):
    """Provide a function that applies a change to a model's output, and returns the verdict on the changed output."""

    def judge(task, module, data, **spec):
        np.savez(tmp_path / "data.npz", **data)
        example = tuple(torch.as_tensor(values[:4]) for name, values in data.items() if name != "label")
        workload = Workload(module=module.eval(), inputs=example, task=task)
        load = backends_for(workload, precision="int8", data=str(tmp_path / "data.npz"), **spec)
        return lambda change: load(lambda model: lambda *inputs: change(model(*inputs), *inputs)).verify().verdict

    torch.manual_seed(0)
    return judge


def rounded(output, *_):
    return (output * 64).round() / 64


def test_embeddings_are_judged_without_padding_by_cosine_and_by_neighbours(judge):
    ids = torch.randint(50, (80, 8))
    mask = (torch.arange(8) < torch.randint(3, 9, (80, 1))).long()
    verdict_of = judge("embedding", Encoder(), {"input_ids": ids, "attention_mask": mask})
    assert verdict_of(rounded).status == "ok"
    assert verdict_of(lambda output, _, mask: output + 100 * (1 - mask[..., None])).status == "ok"
    assert verdict_of(lambda output, *_: -output).status == "wrong"
    shuffled = verdict_of(lambda output, *_: output.roll(1, 0))
    assert shuffled.status == "wrong" and "the cosine is 0.9" in shuffled.reason


def test_too_few_embeddings_prove_nothing(judge):
    data = {"input_ids": torch.randint(50, (6, 8)), "attention_mask": torch.ones(6, 8).long()}
    assert judge("embedding", Encoder(), data)(rounded).status == "unverified"


@pytest.mark.parametrize("classes", [1, 3])
def test_masks_are_judged_by_iou(judge, classes):
    verdict_of = judge("segmentation", nn.Conv2d(2, classes, 3, bias=False), {"input": 4 * torch.randn(160, 2, 12, 12)})
    assert verdict_of(lambda output, _: 3 * rounded(output)).status == "ok"
    moved = verdict_of(lambda output, _: output.roll(1, -1))
    assert moved.status == "wrong" and "mean IoU" in moved.reason


def test_masks_of_one_class_prove_nothing(judge):
    module = nn.Conv2d(2, 1, 3)
    nn.init.constant_(module.bias, 100)
    assert judge("segmentation", module, {"input": torch.randn(8, 2, 20, 20)})(rounded).status == "unverified"


def test_each_quantity_of_a_regression_is_judged_on_its_own_scale(judge):
    module = nn.Linear(6, 2)
    module.weight.data[0] *= 1000
    verdict_of = judge("regression", module, {"input": torch.randn(40, 6)})
    assert verdict_of(rounded).status == "ok"
    assert verdict_of(lambda output, _: output * torch.tensor([1, 0.8])).status == "wrong"
    assert verdict_of(lambda output, _: output * torch.nan).status == "wrong"


def test_a_regressions_labels_give_r_squared(judge, tmp_path):
    module, rows = nn.Linear(6, 1), torch.randn(40, 6)
    data = {"input": rows, "label": module(rows).detach()}
    verdict_of = judge("regression", module, data, labels=str(tmp_path / "data.npz"))
    names = json.loads((tmp_path / "dataset.json").read_text())["held_out"]
    held_out = data["label"][[int(name.partition("[")[2][:-1]) for name in names]]
    accuracy = verdict_of(lambda output, _: output + 0.1).accuracy
    assert (accuracy.metric, accuracy.value) == (
        "R²",
        pytest.approx(1 - 0.01 / float(held_out.var(correction=0)), rel=1e-4),
    )


@pytest.mark.parametrize("metric", [nn.functional.l1_loss, lambda a, b: nn.functional.cosine_similarity(a, b).mean()])
def test_the_users_metric_may_be_a_distance_or_a_score(judge, metric):
    verdict_of = judge(metric, nn.Linear(6, 9), {"input": torch.randn(160, 6)})
    assert [verdict_of(change).status for change in (rounded, lambda output, _: output.flip(1))] == ["ok", "wrong"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("segmentation", r"must be scores of .* and it is float32\[4, 9\]"),
        ("detection", "must give boxes"),
        ("embeding", "did you mean 'embedding'"),
        (lambda a, b: 1 / (a - b).abs().sum(), "inf for two equal outputs"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(judge, task, message):
    with pytest.raises(BadInput, match=message):
        judge(task, nn.Linear(6, 9), {"input": torch.randn(16, 6)})


def scores_of(*counts):
    """Return distinct scores for this many examples of each class, with their labels."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return {"input": 4 * nn.functional.one_hot(labels) + torch.rand(len(labels), len(counts)), "label": labels}


def test_few_examples_are_unverified_and_as_many_as_the_row_asks_for_decide(judge):
    few = judge("classification", nn.Identity(), scores_of(12, 12))(rounded)
    assert (few.status, few.examples_compared, few.error, few.error_low) == ("unverified", 12, 0, 0)
    assert few.error_high == pytest.approx(1 - 0.05 ** (1 / 12))
    assert f"about {few.examples_needed} different examples" in few.reason
    half = few.examples_needed // 2
    enough = judge("classification", nn.Identity(), scores_of(half, half))(rounded)
    assert (enough.status, enough.examples_compared, enough.examples_needed) == ("ok", 2 * half - 64, None)
    assert enough.error_high < enough.error_budget


def test_copies_of_an_example_add_no_evidence(judge):
    data = {"input": scores_of(12, 12)["input"].repeat(20, 1)}
    verdict = judge("classification", nn.Identity(), data)(rounded)
    assert (verdict.status, verdict.examples_compared) == ("unverified", 240)
    assert verdict.error_high == pytest.approx(1 - 0.05 ** (1 / 12))


def test_every_held_out_example_is_run_once_for_both_the_status_and_the_accuracy(judge, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.verify.task_batches._BYTES_PER_FILE", -1)
    data, seen = scores_of(500, 500), collections.Counter()
    verdict_of = judge("classification", nn.Identity(), data, labels=str(tmp_path / "data.npz"))
    verdict = verdict_of(lambda output, rows: seen.update(rows[:, 0].tolist()) or output)
    assert (verdict.status, verdict.examples_compared, verdict.accuracy.examples) == ("ok", 936, 936)
    assert list(seen.values()).count(1) > 900  # The others are among the inputs of the reference.


@pytest.mark.parametrize(("rare", "status"), [(20, "wrong"), (2, "unverified")])
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_rare_class_that_is_lost_counts(judge, tmp_path, rare, status, has_labels):
    labels = {"labels": str(tmp_path / "data.npz")} if has_labels else {}
    verdict_of = judge("classification", nn.Identity(), scores_of(1500, 1500, rare), **labels)
    assert verdict_of(rounded).status == "ok"
    lost = verdict_of(lambda output, _: output * torch.tensor([1, 1, 0]))
    assert (lost.status, lost.error) == (status, 1)
    assert "class 2, 100.0% of its answers differ" in (lost.reason if status == "wrong" else lost.notes[-1].text)


def test_a_constant_answer_is_not_ok_where_one_class_is_nearly_all(judge):
    verdict_of = judge("classification", nn.Identity(), {"input": scores_of(2000, 1)["input"]})
    constant = verdict_of(lambda output, _: 0 * output + torch.tensor([1.0, 0.0]))
    assert constant.status == "unverified" and "may be chance" in constant.reason


@pytest.mark.parametrize(("images", "status"), [(slice(None), "wrong"), (slice(1), "unverified")])
def test_a_small_class_that_is_gone_from_the_masks_counts(judge, images, status):
    scores = torch.rand(160, 3, 128, 128) / 10
    scores[:, 0, :64] = scores[:, 1, 64:] = 0.5
    scores[images, 2, 70:74, 70:74] = 1
    # The one image with the class must not be among those that calibrate.
    with mock.patch.object(split, "for_int8", lambda hashes, *_: (list(hashes)[-2:], list(hashes)[:-2])):
        verdict_of = judge("segmentation", nn.Identity(), {"input": scores})
    assert verdict_of(lambda output, _: output * torch.tensor([1, 1, 0]).view(3, 1, 1)).status == status


def test_regression_takes_answers_of_differing_lengths():
    answers = [np.random.default_rng(length).normal(size=length) for length in range(60, 120)]
    task = Regression(None, None)
    assert task.disagreement(((one, one + 0.02) for one in answers), 0.05).error.value == pytest.approx(0.02, rel=0.05)


def test_examples_on_which_the_model_itself_fails_are_left_out(judge):
    class Refuses(nn.Module):
        def forward(self, input):
            if input.max() > 50:
                raise ValueError("too large")
            return input + 0

    data = {"input": scores_of(200, 200)["input"]}
    data["input"][100:110] += 100
    verdict = judge("classification", Refuses(), data)(rounded)
    assert verdict.status == "ok" and 300 < verdict.examples_compared < 336


@pytest.mark.parametrize(("count", "status"), [(None, "ok"), (12, "unverified"), (200, "ok")])
def test_a_half_precision_needs_enough_examples_unless_the_backend_is_eager(
    backends_for, tmp_path, monkeypatch, count, status
):
    monkeypatch.setattr("harness.verify.judge.too_loose", lambda *_: True)  # The task then judges bf16.
    torch.manual_seed(0)
    np.save(tmp_path / "data.npy", torch.randn(count or 1, 16))
    workload = Workload(module=nn.Linear(16, 3).eval(), inputs=(torch.randn(4, 16),), names=list("abc"))
    load = backends_for(workload, precision="bf16", data=str(tmp_path / "data.npy") if count else None)
    verdict = load(lambda module: module).verify().verdict
    assert (verdict.status, verdict.examples_compared) == (status, count)
    assert ("256 top-1 answers on generated inputs" in verdict.notes[-1].text) == (count is None)
    assert load(Eager()).verify().verdict.status == "ok"
    assert load(lambda module: lambda x: -module(x)).verify().verdict.status == "wrong"
