"""The tasks of ranking, tagging, answering and speech, and the pairs of texts that two of them take."""

import csv
import random
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.metrics
import torch

from harness import BadInput, Workload
from harness.backends import registry
from harness.models import live_data
from harness.models.dataset import Dataset, Loader
from harness.models.restoring import fresh_workload
from harness.programs.generation.transcripts import Transcripts
from harness.programs.registry import program_of
from harness.verify import arrays, estimates
from harness.verify.tasks import ranking, speech
from harness.verify.tasks.answering import Answering
from harness.verify.tasks.tagging import Tagging
from tests.conformance import tiny_models


def tokenizer(firsts, seconds=None, **_):
    return {"input_ids": [[int(number) for text in (*firsts, *(seconds or ())) for number in text.split()]]}


class Closeness(torch.nn.Module):
    """Scores a pair of numbers by how near they are."""

    def forward(self, input_ids):
        return -(input_ids[:, :1] - input_ids[:, 1:2]).abs().float()


def reranker(task="ranking"):
    return Workload(module=Closeness(), inputs=(torch.tensor([[3, 9]]),), tokenizer=tokenizer, task=task)


def write_pairs(path, queries, headings=("query", "passage", "relevance")):
    """Give each query five passages, of which the nearest is relevant. The rows are shuffled."""
    rows = [(query, query + step, int(step == 1)) for query in range(queries) for step in (1, 5, 6, 9, 20)]
    random.Random(0).shuffle(rows)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([headings, *rows])
    return str(path)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_reranker_is_judged_by_its_order_and_not_by_its_scores(backends_for, tmp_path, labelled):
    pairs = write_pairs(tmp_path / "pairs.csv", 330 if labelled else 90)
    load = backends_for(reranker(), precision="int8", data=pairs, labels=pairs if labelled else None)
    faults = {
        "rescaled": lambda scores: 3 * scores + 7,
        "near ties swapped": lambda scores: torch.where(scores == -6, -4.9, scores),
        "best demoted": lambda scores: torch.where(scores == -1, -7, scores),
        "constant": torch.zeros_like,
    }
    verdicts = [load(lambda module, f=fault: lambda ids: f(module(ids))).verify().verdict for fault in faults.values()]
    assert [verdict.status for verdict in verdicts] == ["ok", "ok", "wrong", "wrong"]
    if labelled:
        figures = [(verdict.accuracy.metric, verdict.accuracy.examples, verdict.accuracy.value) for verdict in verdicts]
        assert figures == [("nDCG@10", 317, pytest.approx(value)) for value in (1, 1, 0.5, 1 / np.log2(6))]


def test_ndcg_is_scikit_learns():
    generator = np.random.default_rng(0)
    for count in (2, 7, 30):
        relevances, scores = np.arange(count) % 4, generator.normal(size=count)
        assert ranking.ndcg(relevances, scores) == pytest.approx(
            sklearn.metrics.ndcg_score([relevances], [scores], k=10)
        )


@pytest.fixture
def load_pairs(load_job, monkeypatch):
    def load_pairs(task="ranking", **flags):
        monkeypatch.setattr("harness.programs.loading.load", lambda _: reranker(task))
        return load_job("tiny.py", **flags)

    return load_pairs


@pytest.mark.parametrize("headings", [("Query", "Document"), ("question", "context"), ("text", "text_pair")])
def test_both_texts_are_read_and_a_querys_passages_stay_together(load_pairs, tmp_path, headings):
    job, info = load_pairs(data=write_pairs(tmp_path / "pairs.csv", 40, [*headings, "other"]))
    data, loader = Dataset.read(job), Loader.open(job, fresh_workload(job))
    sides = [
        [loader.reader.batch([name]).tensors[0][0].tolist() for name in names]
        for names in (data.calibration, data.held_out)
    ]
    assert {passage - query for query, passage in sides[0]} == {1, 5, 6, 9, 20}
    assert (info.examples, len(sides[0])) == (200, 65)
    assert {query for query, _ in sides[0]}.isdisjoint(query for query, _ in sides[1])


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("ranking", "query,candidate\n1 2,2\n", "takes pairs of texts"),
        ("embedding", "query,passage\n1,2\n", "takes one text at a time"),
        ("ranking", "query,passage\n1,2\n1,\n", "line 3, has only one text of a pair"),
        ("ranking", "query,passage,label\n1,2,1\n1,3,1\n", "no query .* has passages of different relevance"),
        ("ranking", "query,passage,label\n1,2,yes\n1,3,no\n", "'yes' .* is not a number"),
    ],
)
def test_examples_that_do_not_suit_the_task_are_refused(load_pairs, sandbox, task, content, message):
    with pytest.raises(BadInput, match=message):
        load_pairs(task, **{"labels" if "label" in content else "data": sandbox.write("pairs.csv", content)})


def test_pairs_from_python_keep_both_texts(load_pairs, tmp_path):
    items = [{"query": "1", "passage": "2", "id": "a"}, {"query": ["3", "3"], "passage": ["4", "5"]}]
    path, _ = live_data.write(items, Closeness(), None, labelled=False, folder=tmp_path)
    job, _ = load_pairs(data=str(path))
    loader = Loader.open(job, fresh_workload(job))
    assert [loader.reader.batch([name]).tensors[0].tolist() for name in loader.names] == [[[1, 2]], [[3, 4]], [[3, 5]]]


def test_half_of_a_pair_that_is_not_read_is_named(load_pairs, sandbox):
    _, info = load_pairs("regression", data=sandbox.write("qnli.csv", "question,sentence\n1,2 3\n"))
    assert any("'question' is not read" in remark for remark in info.remarks)


def test_tokens_outside_every_entity_do_not_count_as_agreement():
    task = Tagging(None, None)
    task.workload = SimpleNamespace(names=["O", "B-PER"])
    expected = np.array([1, 1] + [0] * 98)
    found = task.disagreement([(expected, np.array([1] + [0] * 99))] * 10, 0.05)
    assert (found.error.value, found.compared, found.weakness) == (0.5, 20, None)
    assert task.disagreement([(0 * expected, 0 * expected)], 0.05).weakness


def test_an_answer_is_the_best_span_that_is_not_padding():
    task = Answering(None, None)
    task.workload = Workload(module=Closeness(), inputs=(), kwargs={"mask": (mask := torch.tensor([[0, 1, 1, 1, 1]]))})
    logits = {"starts": np.array([[9.0, 0, 3, 0, 4]]), "ends": np.array([[9.0, 5, 0, 4, 0]])}
    assert task.predict(logits, [mask]) == [[(1, 2)]]
    assert task.disagreement([([(1, 2)], [(1, 2)]), ([(0, 2)], [(0, 3)])], 0.05).error.value == 0.5


@pytest.mark.parametrize(
    ("reference", "transcript", "counts"),
    [
        ("He was NOT an ill-disposed man.", " he was not an ill disposed man", (0, 7)),
        ("it's 007\ttoday", "its today now", (2, 3)),
        ("", "hello there", (2, 0)),
        ("hello there", "", (2, 2)),
    ],
)
def test_word_errors_ignore_case_and_punctuation(reference, transcript, counts):
    assert speech.word_errors(reference, transcript) == counts


def test_the_word_error_rate_counts_words_and_a_rise_is_a_loss():
    def rate(answers):
        return speech.WordErrorRate(None, None, {}).score(answers * 200, ["a b c d e f g h i", "j"] * 200)

    before, after = rate(["a b c d e f g h i", "x"]), rate(["a b c", "x"])
    assert (before.value, after.value) == pytest.approx((0.1, 0.7))
    assert estimates.fall(before.as_score(), after.as_score()).value == pytest.approx(0.6)
    assert estimates.fall(after.as_score(), before.as_score()).value == 0


class Frames(torch.nn.Module):
    """Hears one of eight words in each sample of a sound."""

    def forward(self, wave):
        return -(wave[..., None] * 8 - torch.arange(8)).abs()


def test_ctc_is_judged_by_its_transcripts(backends_for, tmp_path):
    words = np.random.default_rng(0).integers(0, 8, (200, 10))
    np.savez(tmp_path / "waves.npz", wave=words.astype("f") / 8)
    workload = Workload(module=Frames(), inputs=(torch.rand(1, 10),), transcribe=lambda ids: " ".join(map(str, ids)))
    load = backends_for(workload, precision="int8", data=str(tmp_path / "waves.npz"))
    same, shifted = (
        load(lambda module, s=shift: lambda wave: module(wave + s)).verify().verdict for shift in (0.03, 0.1)
    )
    assert (same.status, same.error, shifted.status) == ("ok", 0, "wrong")
    assert "1,360 transcribed words" in shifted.reason


@pytest.mark.slow
def test_whisper_is_scored_on_the_tokens_that_the_backend_itself_chooses(load_job, sandbox):
    model = tiny_models.whisper(sandbox.folder / "whisper")
    tiny_models.recordings(sandbox.folder / "sounds", [3000, 8000])
    job, _ = load_job(f"hf:{model}", data="sounds", labels=sandbox.write("said.csv", "file,text\n3000,a\n8000,b"))
    program, workload = program_of(job), fresh_workload(job)
    assert (job.program.task, program.task, Dataset.read(job).truth) == (
        "speech",
        Transcripts,
        {"3000.wav": "a", "8000.wav": "b"},
    )
    runnable = program.wrap(registry.create("eager"), job).load(workload, job.settings, job.folder)

    def run(tensors):
        runnable.bind(tuple(tensors), {})
        runnable()
        return arrays.to_arrays(runnable.outputs())

    features, tokens = workload.kwargs.values()
    own = Transcripts.transcripts(workload, run([features, tokens]))
    misled = [features, torch.full_like(tokens, 5)]  # These stand for the float model's tokens, which differ.
    assert Transcripts.transcripts(workload, run(misled)) != own
    assert Transcripts.transcripts(workload, Transcripts.own_outputs(workload, run, misled, run(misled))) == own

    tiny_models.recordings(sandbox.folder / "long", [17_000])
    with pytest.raises(BadInput, match=r"hears only the start of 17000\.wav"):
        load_job(f"hf:{model}", data="long", labels=sandbox.write("long.csv", "file,transcript\n17000,a"))
