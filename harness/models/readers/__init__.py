"""One reader for each modality of data: images, texts, sounds and tensors.

A reader turns the user's examples into a model's inputs, finds their labels, and writes the code with which a saved
folder reads such data. To add a modality, subclass `reader.Reader` in a new module here, and list it in `READERS`.
"""

READERS = {
    "pictures": "harness.models.readers.images:Images",
    "texts": "harness.models.readers.texts:Texts",
    "sounds": "harness.models.readers.sounds:Sounds",
    "tensors": "harness.models.readers.tensors:Tensors",
}
