"""Other libraries' models, and what their loaders share.

Each of `spec.ZOOS` has a module with `load(context)`. One that has detectors also has `evaluation(workload)`, which
returns the thresholds to change for the mAP that papers give.
"""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.error import HTTPError, URLError

import torch
from PIL import Image

from harness.core.errors import BadInput, did_you_mean, one_line
from harness.data import imaging, synthetic
from harness.models.load_context import LoadContext

_QUICK_SIZE = (128, 192)
_OFFLINE = ("OfflineModeIsEnabled", "LocalEntryNotFoundError", "ConnectError", "ConnectTimeout", "ProxyError")


def unknown(library: str, name: str, known: Iterable[str]) -> BadInput:
    question = did_you_mean(name, known)
    return BadInput(f"{library} has no model {name!r}" + (f": {question}" if question else ""))


def _is_offline(error: BaseException | None) -> bool:
    if error is None or isinstance(error, HTTPError):
        return False
    found = isinstance(error, URLError | ConnectionError | TimeoutError | socket.gaierror)
    return found or type(error).__name__ in _OFFLINE or _is_offline(error.__cause__ or error.__context__)


@contextmanager
def fetching(what: str, remedy: str = "--weights synthetic needs no download") -> Iterator[None]:
    """Turn a failure to download or read `what` into a `BadInput` that names the remedy."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        if _is_offline(error):
            raise BadInput(
                f"cannot download {what}: this machine seems to be offline, or the server is out of reach; {remedy}"
            ) from error
        raise BadInput(f"cannot get {what} ({one_line(error)}); {remedy}") from error


def classes_asked(context: LoadContext) -> int | None:
    """The value of `--classes`, if it was given."""
    asked: int | None = context.take("classes").get("classes")
    if asked and context.pretrained:
        raise BadInput("its pretrained weights fix its classes; give --classes with --weights FILE or synthetic")
    return asked


def free_size(context: LoadContext, usual: imaging.Size) -> imaging.Size:
    """The input size of a model that takes any: the one asked for, a small one for `--quick`, or `usual`."""
    return context.spec.size or (_QUICK_SIZE if context.spec.quick else usual)


def picture(size: imaging.Size, seed: int = 0) -> Image.Image:
    return Image.fromarray(synthetic.images(seed, 1, size)[0].permute(1, 2, 0).byte().numpy())


def example(preprocess: Callable[[Image.Image], Any], batch: int, size: imaging.Size) -> tuple[torch.Tensor, ...]:
    """Synthetic pictures of this size, prepared as real ones would be."""
    return tuple(imaging.stacked([imaging.parts(preprocess, picture(size, seed))[0] for seed in range(batch)]))
