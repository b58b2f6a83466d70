"""Find the span of a context that answers a question. A saved model gets a copy of this file.

transformers 5 has no pipeline for this. The rules and numbers here give the answers of the pipeline in transformers 4.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data import scores

WINDOW_TOKENS = 384  # A longer question and context are read in several windows.
_OVERLAP_TOKENS = 128
_ANSWER_TOKENS = 15  # the longest answer
_SPANS_IN_A_WINDOW = 12  # This many spans count, since several may stand for the same words.

# Takes a window's tokens, and returns the logits of each of them being the answer's first token and its last.
Model = Callable[[Mapping[str, Any]], list[NDArray[Any]]]


def likeliest(starts: NDArray[Any], ends: NDArray[Any], count: int) -> list[tuple[int, int]]:
    """Return the first and the last token of the spans whose two logits have the largest sums, from the best on."""
    firsts, extra = np.divmod(np.arange(len(starts) * _ANSWER_TOKENS), _ANSWER_TOKENS)
    firsts, lasts = (values[firsts + extra < len(ends)] for values in (firsts, firsts + extra))
    order = np.argsort(-(starts[firsts] + ends[lasts]), kind="stable")[:count]
    return list(zip(firsts[order].tolist(), lasts[order].tolist(), strict=True))


def answer(tokenizer: Any, question: str, context: str, model: Model) -> dict[str, Any]:
    """Return the likeliest `answer`, with its `score`, and its `start` and `end` among the context's characters.

    A span is widened to whole words, and the scores of spans with the same words are added up.
    """
    most = min(WINDOW_TOKENS, tokenizer.model_max_length)
    overlap = min(_OVERLAP_TOKENS, most // 2)
    pair = (question, context) if tokenizer.padding_side == "right" else (context, question)
    sequence = 1 if tokenizer.padding_side == "right" else 0  # the place of the context in the pair
    question_tokens = len(tokenizer.tokenize(question)) + tokenizer.num_special_tokens_to_add(pair=True)
    if question_tokens + min(len(tokenizer.tokenize(context)), overlap + 1) > most:
        raise ValueError(
            f"The question takes {question_tokens} of {most} tokens, which leaves too few for the context."
        )
    truncation = ("only_first", "only_second")[sequence]
    windows = tokenizer(*pair, truncation=truncation, max_length=most, stride=overlap, return_overflowing_tokens=True)
    found: dict[str, dict[str, Any]] = {}
    for number, encoding in enumerate(windows.encodings):
        places = [place for place, owner in enumerate(encoding.sequence_ids) if owner == sequence]
        # The model points at this token if there is no answer, so it takes a share of the probability.
        no_answer = [place for place, token in enumerate(encoding.ids) if token == tokenizer.cls_token_id]
        logits = model({name: [values[number]] for name, values in windows.items()})
        starts, ends = (scores.activated(side[places + no_answer], "softmax")[: len(places)] for side in logits)
        for first, last in likeliest(logits[0][places], logits[1][places], _SPANS_IN_A_WINDOW):
            start = encoding.word_to_chars(encoding.word_ids[places[first]], sequence)[0]
            end = encoding.word_to_chars(encoding.word_ids[places[last]], sequence)[1]
            new = {"answer": context[start:end], "score": 0.0, "start": start, "end": end}
            found.setdefault(context[start:end].lower(), new)["score"] += float(starts[first] * ends[last])
    if not found:
        raise ValueError("The context is empty, so it holds no answer.")
    return max(found.values(), key=lambda span: span["score"])
