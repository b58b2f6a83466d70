"""Group a text's tags into entities with transformers' own pipeline. A saved model gets a copy of this file."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray
from transformers.pipelines.token_classification import AggregationStrategy, TokenClassificationPipeline

from harness.data import scores

_STRATEGY = AggregationStrategy.FIRST  # A word has the tag of its first token, so no entity ends within a word.
_NO_ENTITY = "O"


def find(tokenizer: Any, names: Sequence[str], text: str, logits: NDArray[Any]) -> list[dict[str, Any]]:
    """Return the entities of the text. `logits` has a row for each of its tokens, and `names` names the tags."""
    # The pipeline's constructor needs the PyTorch model. The two methods below need only the names of its tags.
    pipeline = object.__new__(TokenClassificationPipeline)
    pipeline.tokenizer = tokenizer
    pipeline.model = SimpleNamespace(config=SimpleNamespace(id2label=names or list(map(str, range(logits.shape[1])))))
    wanted = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    encoded = tokenizer(text, truncation=True, max_length=len(logits), **wanted)
    ids, offsets, is_special = (encoded[key] for key in ("input_ids", "offset_mapping", "special_tokens_mask"))
    probabilities = scores.activated(logits[: len(ids)], "softmax")
    tokens = pipeline.gather_pre_entities(text, ids, probabilities, offsets, is_special, _STRATEGY)
    return [
        {
            "name": group["entity_group"],
            "text": text[group["start"] : group["end"]],
            "score": float(group["score"]),
            "start": group["start"],
            "end": group["end"],
        }
        for group in pipeline.aggregate(tokens, _STRATEGY)
        if group["entity_group"] != _NO_ENTITY
    ]
