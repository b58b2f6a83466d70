"""Loaders for other libraries' models, and the helpers that those loaders share.

Each library in `spec.ZOOS` has a module here that defines `load(context)`. If the library has detectors, its module
also defines `evaluation(workload)`, which returns the thresholds to change to score mAP as papers do.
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
# The class names of the exceptions that huggingface_hub and its HTTP client raise when they cannot reach the server.
_OFFLINE = ("OfflineModeIsEnabled", "LocalEntryNotFoundError", "ConnectError", "ConnectTimeout", "ProxyError")
_NEEDS_ACCESS = (
    "the model is private, gated or not served here, or its name is wrong; check the name, accept any terms on the "
    "model's page, and log in with 'hf auth login' or set HF_TOKEN"
)
# What the user can do about each of a server's refusals, by its HTTP status.
_REFUSALS = {
    401: _NEEDS_ACCESS,
    403: _NEEDS_ACCESS,
    404: "it has no such model, revision or file; check the name, and any @REVISION",
    429: "it has had too many requests; try again in a few minutes, or log in, which raises the limit",
}


def unknown(library: str, name: str, valid_names: Iterable[str]) -> BadInput:
    """Return the error for a model name that the library does not have, with the closest valid name if there is any."""
    suggestion = did_you_mean(name, valid_names)
    return BadInput(f"{library} has no model {name!r}" + (f": {suggestion}" if suggestion else ""))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and each error that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def http_status(error: BaseException) -> int | None:
    """Return the status with which a server refused the request behind this error, or None if none did."""
    statuses = (
        cause.code if isinstance(cause, HTTPError) else getattr(getattr(cause, "response", None), "status_code", None)
        for cause in _causes(error)
    )
    return next(filter(None, statuses), None)


def is_offline(error: BaseException) -> bool:
    """Return whether the request behind this error reached no server."""
    return http_status(error) is None and any(
        isinstance(cause, URLError | ConnectionError | TimeoutError | socket.gaierror)
        or type(cause).__name__ in _OFFLINE
        for cause in _causes(error)
    )


@contextmanager
def fetching(what: str, remedy: str = "--weights synthetic needs no download") -> Iterator[None]:
    """Turn a failure to download or read `what` into a `BadInput` that names the remedy."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        if status := http_status(error):
            advice = _REFUSALS.get(status, "try again later")
            raise BadInput(f"cannot download {what}, since the server answers {status}: {advice}") from error
        if is_offline(error):
            raise BadInput(
                f"cannot download {what}: this machine seems to be offline, or the server cannot be reached; {remedy}"
            ) from error
        raise BadInput(f"cannot get {what} ({one_line(error)}); {remedy}") from error


def classes_asked(context: LoadContext) -> int | None:
    """Return the value of `--classes`, or None if it was not given. The option is refused with pretrained weights."""
    classes: int | None = context.take("classes").get("classes")
    if classes and context.pretrained:
        raise BadInput("its pretrained weights fix its classes; --classes needs --weights FILE or --weights synthetic")
    return classes


def free_size(context: LoadContext, usual: imaging.Size) -> imaging.Size:
    """Return the image size for a model that takes any size: `--size`, a small size for `--quick`, or else `usual`."""
    return context.spec.size or (_QUICK_SIZE if context.spec.quick else usual)


def synthetic_image(size: imaging.Size, seed: int = 0) -> Image.Image:
    return Image.fromarray(synthetic.images(seed, 1, size)[0].permute(1, 2, 0).byte().numpy())


def example(preprocess: Callable[[Image.Image], Any], batch: int, size: imaging.Size) -> tuple[torch.Tensor, ...]:
    """Return a batch of synthetic images of this size, preprocessed as real images would be."""
    return tuple(imaging.stacked([imaging.parts(preprocess, synthetic_image(size, seed))[0] for seed in range(batch)]))
