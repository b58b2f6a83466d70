"""Speech: the prediction is the transcript of a recording, which is scored by its word error rate."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput, first_few
from harness.core.job import Job
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data.labels import Labels
from harness.models.readers.reader import Batch, Reader
from harness.models.readers.sounds import Sounds
from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.scorer import Scorer, mean_accuracy
from harness.verify.tasks.task import (
    Disagreement,
    MatchedLabels,
    ModelWithExamples,
    Pairs,
    SavedAnswer,
    Task,
    first_output,
)

WORD_ERROR_RATE = "word error rate"
_NO_WORDS = "The float model hears no words, or the same in every input, so agreement proves nothing; give speech."


def word_errors(reference: str, transcript: str) -> tuple[int, int]:
    """Return the number of words that are replaced, missing or added, and the number of words in the reference.

    Case and punctuation do not count, and a hyphen separates words.
    """
    import jiwer  # It comes with the hf extra.

    steps = [jiwer.SubstituteRegexes({r"[\s\-\u2010-\u2015]+": " "}), jiwer.ToLowerCase(), jiwer.RemovePunctuation()]
    to_words = jiwer.Compose([*steps, jiwer.RemoveMultipleSpaces(), jiwer.Strip(), jiwer.ReduceToListOfListOfWords()])
    counts = jiwer.process_words(reference, transcript, to_words, to_words)
    return counts.substitutions + counts.deletions + counts.insertions, len(counts.references[0])


class WordErrorRate(Scorer):
    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        return Speech.transcripts(self.workload, outputs)

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        """Return the errors in all recordings over the words in all, so a long recording counts for more."""
        errors, words = np.transpose(list(map(word_errors, labels, answers)))
        accuracy = mean_accuracy(WORD_ERROR_RATE, errors / words.mean()) if words.any() else None
        return accuracy and replace(accuracy, is_error=True)


class Speech(Task):
    """The task of a model that scores the tokens at each frame of a sound, as one that was trained with CTC does."""

    noun = "transcribed words"
    output_ranks = (3,)
    output_form = "scores of (examples, frames, tokens)"
    scorer_class: type[Scorer] = WordErrorRate
    labels_decide_int8 = True
    label_roles = ("transcript", "text", "label")

    @classmethod
    def can_transcribe(cls, workload: Workload) -> bool:
        return workload.transcribe is not None

    @classmethod
    def transcripts(cls, workload: Workload, outputs: Outputs) -> list[str]:
        assert workload.transcribe is not None
        return list(map(workload.transcribe, first_output(outputs).argmax(-1).tolist()))

    @classmethod
    def check_output(cls, job: Job, workload: Workload, output: Any, batch: int | None) -> None:
        super().check_output(job, workload, output, batch)
        if not cls.can_transcribe(workload):
            raise BadInput(
                f"for the task {job.program.task}, it needs a way to turn its tokens into text: the tokeniser of an "
                "hf: model, or `transcribe` in a Workload"
            )
        if find_spec("jiwer") is None:
            raise BadInput("comparing transcripts needs jiwer; install torchderby's 'hf' extra")

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self.transcripts(self.workload, outputs)

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the word error rate against the float model's transcripts, each of which counts for at most 100%."""
        both = list(pairs)
        errors, words = np.transpose([word_errors(expected, actual) for expected, actual in both])
        error = estimates.share(errors, np.maximum(errors, words))
        weakness = _NO_WORDS if not words.any() or len({expected for expected, _ in both}) < 2 else None
        return Disagreement(error, int(words.sum()), f"{error.value:.1%} differ", weakness=weakness)

    @classmethod
    def match_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        if labels.noun != "label":
            raise BadInput(f"--labels {labels.file} must be a table with the columns 'file' and 'transcript'")
        reader = model.loader.reader
        if cut := [name for name in (reader.cut if isinstance(reader, Sounds) else ()) if name in labels.truth]:
            raise BadInput(
                f"the model hears only the start of {first_few(cut)}, so a word error rate would mislead; "
                "split each long recording and its transcript, or remove it"
            )
        return MatchedLabels(replace(model.dataset, truth=labels.truth))

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        assert workload.transcribe is not None
        code = 'return {"text": transcribe(np.asarray(results[0])[0].argmax(-1).tolist())}'
        return SavedAnswer(code, steps={"transcribe": workload.transcribe})
