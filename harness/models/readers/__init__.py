"""One reader for each modality of data: images, texts, pairs of texts, sounds and tensors.

A reader turns the user's examples into a model's inputs, finds their labels, and writes the code with which a saved
folder reads such data. To add a modality, subclass `reader.Reader` in a new module here, and list it in `MODALITIES`.
The parent process reads this list, so this file must not import torch.
"""

from typing import NamedTuple

from harness.data import tables


class Modality(NamedTuple):
    reader: str  # the reader's class, as "module:name"
    suffixes: tuple[str, ...]  # the endings of the files that it reads


# A saved folder reads the first of these modalities for which the model has a preprocessing step.
MODALITIES = {
    "images": Modality("harness.models.readers.images:Images", (".jpg", ".jpeg", ".png", ".webp")),
    "texts": Modality("harness.models.readers.texts:Texts", (".txt", *tables.SUFFIXES)),
    "pairs": Modality("harness.models.readers.pairs:Pairs", ()),  # A table's headings tell pairs from texts.
    "sounds": Modality("harness.models.readers.sounds:Sounds", (".wav", ".flac", ".ogg", ".mp3")),
    "tensors": Modality("harness.models.readers.tensors:Tensors", (".npz", ".npy", ".safetensors", ".pt", ".pth")),
}
