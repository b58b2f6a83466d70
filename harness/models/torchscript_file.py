"""Load a model from a file that `torch.jit.save` wrote, and find example inputs for it."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from harness.backends import needs
from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload
from harness.data import pickles, synthetic, tensor_files
from harness.models import inputs
from harness.models.load_context import LoadContext

_SIDE = 224  # the height and width of the example image, unless --size is given


def _candidate_examples(context: LoadContext, module: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yield example inputs to try, since a TorchScript file does not store any.

    The first three candidates read the user's tensors as a stack of examples, as a single example without a batch axis,
    and as they are. Next comes noise in the shapes that the model was traced with, and last a synthetic image.
    """
    if context.data and context.data.modality == "tensors":
        content = tensor_files.read(path := context.data.folder / context.data.files[0])
        input_count = len(content.keys() - set(tensor_files.LABELS))
        names = inputs.parameters_of(module)
        stored = tensor_files.for_inputs(
            content, [name for name in names if name in content] or names[:input_count], path
        )
        tensors = [tensor.float() if tensor.is_floating_point() else tensor for tensor in stored]
        yield from (
            [tensor[:1] if tensor.ndim else tensor for tensor in tensors],
            [tensor[None] for tensor in tensors],
            tensors,
        )
    if traced := pickles.traced_inputs(Path(str(context.spec.file))):
        # Integer inputs get only 0 and 1, which are valid whether the input is an index, a mask or a token type.
        yield [
            torch.randn(shape).to(dtype) if dtype.is_floating_point else (torch.rand(shape) < 0.75).to(dtype)
            for dtype, shape in traced
        ]
    if context.spec.size or (context.data and context.data.modality == "images"):
        yield [synthetic.images(0, 1, context.spec.size or (_SIDE, _SIDE)).float() / 255]


def load(context: LoadContext) -> Workload:
    """Return the file's module as a workload, with the first candidate example that the module can run."""
    if problem := needs.torchscript():
        raise BadInput(problem)

    def read_module() -> torch.nn.Module:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            loaded: torch.nn.Module = torch.jit.load(context.spec.file, map_location="cpu")
        return loaded.eval()

    try:
        probe = read_module()
    except (RuntimeError, ValueError) as error:
        raise BadInput(f"it is truncated, or a newer PyTorch wrote it ({one_line(error)})") from error
    for example in _candidate_examples(context, probe):
        with suppress(RuntimeError), torch.no_grad():
            probe(*(tensor.clone() for tensor in example))
            # The file is read again, because the calls above may have changed the module's state.
            return Workload(module=read_module(), inputs=tuple(tensor.clone() for tensor in example))
    raise BadInput(
        "no example input was found that it can run; give one with --data FILE.npz, give --size if it takes images, "
        "or load it in a FILE.py whose build() returns an example"
    )
