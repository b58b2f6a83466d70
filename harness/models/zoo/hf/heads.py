"""Work out what a model's outputs mean from its head, as transformers' pipelines and sentence-transformers do."""

from typing import Any

from harness.core.model_spec import ANSWERING, GENERATE, RANKING, SPEECH
from harness.data import texts
from harness.models.load_context import LoadContext
from harness.models.zoo.hf.sentence_transformers import Steps

SOUND_INPUTS = ("input_values", "input_features")
# The task of each head that needs no further look at the model, by the ending of the class's name.
_TASKS = {
    "ForTokenClassification": "tagging",
    "ForQuestionAnswering": ANSWERING,
    "ForQuestionAnsweringSimple": ANSWERING,
    "ForCTC": SPEECH,
}
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification", "WithTeacher")


def transcribes_by_generating(network: Any) -> bool:
    return network.main_input_name in SOUND_INPUTS and network.config.is_encoder_decoder and network.can_generate()


def _generates(network: Any, context: LoadContext) -> bool:
    """Return whether a call is a whole generation. A model such as Whisper generates when it is given recordings."""
    spec = context.spec
    has_recordings = context.data is not None and context.data.modality == "sounds"
    is_speech = spec.task == SPEECH or (spec.task is None and has_recordings)
    return spec.task == GENERATE or (is_speech and not spec.partial and transcribes_by_generating(network))


def _activation(config: Any) -> str | None:
    if config.problem_type == "regression":
        return None
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def _classifier(config: Any, steps: Steps, context: LoadContext) -> dict[str, Any]:
    has_pairs = context.data is not None and context.data.modality == "pairs"
    if config.num_labels == 1 and (steps.is_cross_encoder or has_pairs):
        return {"task": RANKING, "activation": steps.activation if steps.is_cross_encoder else "sigmoid"}
    is_regression = config.num_labels == 1 or config.problem_type == "regression"
    return {"task": "regression" if is_regression else None, "activation": _activation(config)}


def fields_of(network: Any, steps: Steps, context: LoadContext) -> dict[str, Any]:
    """Return the fields of the `Workload` that say what the outputs mean."""
    name, config = type(network).__name__, network.config
    if _generates(network, context):
        return {"task": GENERATE}
    if steps.pooling:  # sentence-transformers reads only the last hidden state.
        return {
            "task": "embedding",
            "pooling": steps.pooling,
            "normalize": steps.normalize,
            "outputs": ["last_hidden_state"],
        }
    labels = config.id2label or {}
    names = [str(labels.get(index, index)) for index in range(max(labels, default=-1) + 1)]
    fields: dict[str, Any] = (
        {"names": names or None} if name.endswith(("Classification", "Detection", *_CLASSIFIERS)) else {}
    )
    if name.endswith(_CLASSIFIERS):
        return fields | _classifier(config, steps, context)
    return fields | {"task": next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)}


def image_embedding(output: Any) -> dict[str, Any]:
    """Return the fields of a vision transformer without a head, whose `output` has a pooled vector for each image."""
    ranks = [getattr(output.get(name), "ndim", 0) for name in ("last_hidden_state", "pooler_output")]
    return {"task": "embedding", "pooling": texts.POOLER} if ranks == [3, 2] else {}
