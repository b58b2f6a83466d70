"""Give a model of sound its example and its feature extractor."""

from collections.abc import Sequence
from dataclasses import replace

import transformers

from harness.core.workload import Workload
from harness.data.synthetic import noise_of
from harness.models import axes
from harness.models.zoo.hf.hub import Repository

SECONDS = 4  # the length of the example sound


def with_sound(repository: Repository, workload: Workload, name: str, batch: int, accepted: Sequence[str]) -> Workload:
    """Return the workload with processed noise as the input called `name`, and with the model's feature extractor."""
    extractor = repository.require(transformers.AutoFeatureExtractor, "preprocessor_config.json")
    sound = 0.1 * noise_of(0, name, (batch, SECONDS * extractor.sampling_rate))
    features = extractor(list(sound), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    kwargs = {name: features[name].float()}
    # Unless the extractor pads every sound to one length, as Whisper's does, a shorter sound gives a shorter input.
    shorter = extractor(
        list(sound[:, : sound.shape[1] // 2]), sampling_rate=extractor.sampling_rate, return_tensors="pt"
    )
    has_length = shorter[name].shape[1] != features[name].shape[1]
    if has_length and "attention_mask" in features and "attention_mask" in accepted:
        kwargs["attention_mask"] = features["attention_mask"]
    named_axes = dict.fromkeys(kwargs, (None, axes.LENGTH)) if has_length else {}
    return replace(workload, kwargs=kwargs, processor=extractor, axes=named_axes)
