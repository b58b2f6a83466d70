"""At int8, each task passes a small error, and catches the faults that it is about."""

import numpy as np
import pytest
import torch
from torch import nn

from harness import BadInput, Workload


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
    ids = torch.randint(50, (40, 8))
    mask = (torch.arange(8) < torch.randint(3, 9, (40, 1))).long()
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
    verdict_of = judge("segmentation", nn.Conv2d(2, classes, 3, bias=False), {"input": 4 * torch.randn(8, 2, 20, 20)})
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
    held_out = data["label"][::2]
    accuracy = verdict_of(lambda output, _: output + 0.1).accuracy
    assert (accuracy.metric, accuracy.value) == (
        "R²",
        pytest.approx(1 - 0.01 / float(held_out.var(correction=0)), rel=1e-4),
    )


@pytest.mark.parametrize("metric", [nn.functional.l1_loss, lambda a, b: nn.functional.cosine_similarity(a, b).mean()])
def test_the_users_metric_may_be_a_distance_or_a_score(judge, metric):
    verdict_of = judge(metric, nn.Linear(6, 9), {"input": torch.randn(16, 6)})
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


def answers_of_two_classes(first, second):
    """Return distinct scores for this many held-out examples of each class. A calibrating example follows each."""
    classes = torch.tensor([0] * first + [1] * second).repeat_interleave(2)
    return {"input": 4 * nn.functional.one_hot(classes, 2) + torch.rand(len(classes), 2)}


@pytest.mark.parametrize(("counts", "status"), [((2, 2), "unverified"), ((3, 3), "ok"), ((31, 1), "unverified")])
def test_a_classifier_must_agree_on_more_than_chance_would(judge, counts, status):
    data = answers_of_two_classes(*counts)
    assert judge("classification", nn.Identity(), data)(rounded).status == status


def test_a_constant_answer_is_not_ok_where_one_class_is_nearly_all(judge):
    data = answers_of_two_classes(38, 2)
    constant = judge("classification", nn.Identity(), data)(lambda output, _: 0 * output + torch.tensor([1.0, 0.0]))
    assert constant.status == "unverified" and "on 38 of 40 answers, which may be chance" in constant.reason
