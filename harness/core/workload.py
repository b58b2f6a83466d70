"""`Workload`, a model together with the inputs that it is called on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from PIL import Image


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model with example inputs. The call that is benchmarked is `module(*inputs, **kwargs)`.

    Attributes:
        postprocess: For a detector, turns the module's output into a dict for each image, with `boxes` (x1, y1, x2, y2
            in input pixels), `scores` and `labels`. All backends share this function, and it is timed separately.
        preprocess: Turns an RGB Pillow image into one item of the first input's batch. If the image does not fill the
            tensor, the function returns `(tensor, (x1, y1, x2, y2))`, with the image's position in input pixels.
        names: The names of the classes, in order.
        tokenizer: Turns texts into inputs. It is called like a tokeniser from transformers.
        prompt: A text that goes before each text that is tokenised.
        named_prompts: Other such texts, of which a saved folder's `--prompt` chooses one by its name.
        processor: Turns sounds into inputs. It is called like a feature extractor from transformers.
        transcribe: For a model that scores tokens at each frame of a sound, turns the best token of each frame into
            text. It gives the model the task "speech".
        axes: The names of the inputs' axes, as in `{"x": ("batch", "length")}` or `{"x": {1: "length"}}`.
        task: How outputs are judged at a reduced precision. This is the name of a task, or a function that takes the
            float model's output and a backend's output. With the task "generate", the module is a model from
            transformers, the inputs are its prompt, and a call is a whole generation.
        outputs: The names of the outputs that count. The others are not built, timed or saved. By default all count,
            except those that the model's task never reads.
        pooling: How an embedding is made from the tokens. This is one of `data.texts.POOLINGS`, or "pooler" for the
            output called pooler_output.
        normalize: Whether a saved folder scales an embedding to unit length.
        activation: How a saved folder turns a classifier's or a reranker's logits into scores: "softmax" or "sigmoid".
        loss: With the task "train", turns the module's output into the loss.
        optimizer: With the task "train", makes the optimiser from the list of parameters.
    """

    module: torch.nn.Module
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    postprocess: Callable[[Any], Sequence[Mapping[str, torch.Tensor]]] | None = None
    preprocess: Callable[[Image.Image], Any] | None = None
    names: Sequence[str] | None = None
    tokenizer: Callable[..., Any] | None = None
    prompt: str = ""
    named_prompts: Mapping[str, str] = field(default_factory=dict)
    processor: Any = None
    transcribe: Callable[[list[int]], str] | None = None
    axes: Mapping[str, Sequence[str | None] | Mapping[int, str]] | None = None
    task: str | Callable[[Any, Any], Any] | None = None
    outputs: Sequence[str] | None = None
    pooling: str = "mean"
    normalize: bool = False
    activation: str | None = None
    loss: Callable[[Any], torch.Tensor] | None = None
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None
