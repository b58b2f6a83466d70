"""A model together with what it is called on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from PIL import Image


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is benchmarked: `module(*inputs, **kwargs)`.

    For a detector, `postprocess` turns the module's output into one dict of `boxes` (x1, y1, x2, y2 in input
    pixels), `scores` and `labels` per picture. It is shared by all backends and timed apart.

    `preprocess` turns an RGB Pillow picture into its share of the first input. If the picture does not fill that, it
    returns `(tensor, (x1, y1, x2, y2))`, with the picture's place in input pixels. `names` are the classes', in order.
    `tokenizer` and `processor` turn texts and sound into inputs, and are called as those of transformers are.

    `axes` names the axes of inputs, as in `{"x": ("batch", "length")}` or `{"x": {1: "length"}}`.

    `task` says what matters at a reduced precision: the name of a task, or a function of the float model's
    output and a backend's. An embedding is the "mean" of the tokens or that of the first, "cls", as `pooling` says.
    With `normalize`, a saved folder gives it unit length. With "generate", the module is a model of transformers, its
    inputs are the prompt, and a call is a whole generation.
    """

    module: torch.nn.Module
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    postprocess: Callable[[Any], Sequence[Mapping[str, torch.Tensor]]] | None = None
    preprocess: Callable[[Image.Image], Any] | None = None
    names: Sequence[str] | None = None
    tokenizer: Callable[..., Any] | None = None
    processor: Any = None
    axes: Mapping[str, Sequence[str | None] | Mapping[int, str]] | None = None
    task: str | Callable[[Any, Any], Any] | None = None
    pooling: str = "mean"
    normalize: bool = False
