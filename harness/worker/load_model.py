"""Load a model, prove that it runs its example, and take its snapshot."""

import os
import secrets
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.core import digest, user_code
from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.model_spec import SYNTHETIC
from harness.core.notes import Note
from harness.core.protocol import DYNAMO, ModelInfo
from harness.core.tensors import detections
from harness.core.tensors.shapes import integers
from harness.core.workload import Workload
from harness.data import imaging
from harness.models import (
    axes,
    batch_axes,
    fingerprint,
    half_weights,
    inputs,
    mixed_precision,
    script,
    snapshot,
)
from harness.models.fingerprint import OpTrace
from harness.models.load_context import LoadContext
from harness.models.restoring import configure_torch, fresh_workload, save_layout
from harness.programs import loading, registry
from harness.verify import arrays
from harness.verify.dataset_check import DatasetCheck
from harness.verify.tasks import choice
from harness.worker import stopwatch

# Each takes a second or more to import, and leaves a process fit to be forked.
_SLOW_IMPORTS = (DYNAMO, "torchvision", "timm", "transformers.modeling_utils")
_SET_BY_IMPORTS = {"TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}


def _libraries(environment: Mapping[str, str], path: tuple[str, ...]) -> list[str] | None:
    """Those that came from the `path` that this process began with.

    None if the model has changed that `environment`, since a library may read it as it is imported.
    """
    if {name for name, _ in os.environ.items() ^ environment.items()} - _SET_BY_IMPORTS:
        return None
    return [name for name in _SLOW_IMPORTS if str(getattr(sys.modules.get(name), "__file__", "")).startswith(path)]


def _require_dense_inputs(workload: Workload) -> None:
    """Test inputs are made by changing the example's values in place, and exported files take only dense tensors."""
    for _, path, leaf in inputs.arguments_of(workload):
        if isinstance(leaf, torch.Tensor) and (leaf.layout != torch.strided or leaf.is_nested):
            kind = "nested" if leaf.is_nested else str(leaf.layout).removeprefix("torch.")
            raise BadInput(
                f"its input {path} is a {kind} tensor, and only dense inputs can be verified; "
                "pass dense tensors, and make that one from them inside forward"
            )


def _batch_and_size(workload: Workload, named: axes.Names) -> tuple[int | None, str | None]:
    example = inputs.example_of(workload)
    shapes = [tuple(one.shape) for one in example]
    if inputs.is_listed(workload):
        return imaging.capacity(example, True), "{}x{}".format(*shapes[0][1:])
    size = next((f"{shape[2]}x{shape[3]}" for shape in shapes if len(shape) == 4), None)
    batch = axes.batch_of(named)
    pairs = zip(shapes, batch_axes.leading(example) if set(batch) == {None} else batch, strict=True)
    return next((shape[axis] for shape, axis in pairs if axis is not None), None), size


def _weights_digest(workload: Workload) -> str:
    layers = [type(layer).__name__ for layer in workload.module.modules()]
    return fingerprint.of_values([layers, snapshot.weights(workload.module)])


def _holds_detections(output: Any) -> bool:
    """Whether the output is a list of dicts of boxes, scores and labels, as with torchvision's detectors."""
    listed = output if isinstance(output, list | tuple) else ()
    return bool(listed) and all(isinstance(one, Mapping) and {"boxes", "scores", "labels"} <= {*one} for one in listed)


def _count_boxes(workload: Workload, output: Any) -> int | None:
    """How many boxes there are in this output. None if the model is no detector."""
    if workload.postprocess is None and not _holds_detections(output):
        return None
    try:
        found = (workload.postprocess or detections.as_found)(output)
    except Exception as error:
        raise BadInput(f"its postprocess raised {script.blamed(error)}") from error
    return sum(len(picture["scores"]) for picture in arrays.to_detections(found))


@contextmanager
def _repeatable() -> Iterator[None]:
    """Make torch deterministic.

    Otherwise cuDNN may choose other kernels in each process, and sums come in any order.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic, torch.get_deterministic_debug_mode()
    cudnn.benchmark, cudnn.deterministic = False, True
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before[:2]
        torch.set_deterministic_debug_mode(before[2])


def _computation(job: Job, products: mixed_precision.HalfProducts) -> str:
    """A hash of what the model and its post-processing do on the example, and of what they give."""
    workload = fresh_workload(job)
    try:
        with _repeatable(), OpTrace() as trace, products:
            output = workload.module(*workload.inputs, **workload.kwargs)
            found = workload.postprocess(output) if workload.postprocess else None
        return digest.of(trace.digest(), fingerprint.of_values([arrays.to_arrays(output), found]))
    except Exception:  # what cannot be traced is never taken from the cache
        traceback.print_exc()
        return secrets.token_hex()


@torch.no_grad()
def load(asked: Job, shared_with: Path | None, onnx_files: Sequence[str] = ()) -> ModelInfo:
    """`shared_with` is the folder of the job whose build this one shares, and so whose module it must have."""
    job, environment, path = asked.in_fp32(), dict(os.environ), tuple(sys.path)
    spec, context, watched, notes = job.spec, LoadContext(job.spec), fingerprint.watch_sources(), []
    dataset = DatasetCheck(asked, context.data, context.remarks) if context.data else None
    read = fingerprint.watch_reading()
    with torch.enable_grad():  # a user's build() may train
        workload = snapshot.on_device(loading.load(context), "cpu")
    job = job.knowing(kind=registry.for_model(spec, workload.task).name)
    _require_dense_inputs(workload)
    workload, saved_in, in_fp32 = half_weights.widened(workload)
    named_axes = context.axes or axes.of(workload, find_batch=False)
    if shared_with:
        workload = replace(
            workload, module=snapshot.restore(spec, replace(job, folder=shared_with).snapshot_file, "cpu").module
        )
    configure_torch(job.settings)
    if any(module.training for module in workload.module.modules()):
        workload.module.eval()
        notes.append("The model was in training mode, and was switched to eval.")
    if dataset:
        workload = dataset.with_examples(workload, named_axes)
    inputs_digest = fingerprint.of_values((workload.inputs, dict(workload.kwargs)))[:32]
    # This comes after the digest, since another version of torch may compute slightly different values.
    workload = registry.program_of(job).complete_example(workload)
    snapshot.save(workload, job.snapshot_file, loading.load)
    vocabulary: Any = getattr(workload.tokenizer, "get_vocab", dict)()  # which lies in native code
    values, weights = digest.of(fingerprint.of_values(workload), vocabulary), _weights_digest(workload)
    example = inputs.example_of(workload)
    shapes = tuple(tuple(one.shape) for one in example)
    described = [f"{str(one.dtype).removeprefix('torch.')}{list(one.shape)}" for one in example]
    batch, size = _batch_and_size(workload, named_axes)
    takes_images = inputs.preprocess_of(workload) is not None

    del workload  # so that the weights are in memory once
    workload = fresh_workload(job)
    try:
        output = workload.module(*workload.inputs, **workload.kwargs)
    except Exception as error:
        raise BadInput(f"it cannot run its example inputs: {script.blamed(error)}") from error
    if not arrays.to_arrays(output):
        raise BadInput("it returns no numbers, so there is nothing to compare")
    save_layout(output, job.layout_file)
    warnings = dataset.warnings if dataset else []
    boxes = _count_boxes(workload, output)
    job = job.knowing(is_detector=boxes is not None, has_dataset=dataset is not None)
    job = job.knowing(task=choice.choose(job, workload, output, batch, registry.TASKS))
    has_torchscript = isinstance(workload.module, torch.jit.ScriptModule)
    if dataset:
        dataset.describe(workload, output, boxes is not None)
        dataset.match_labels(workload, output, registry.program_of(job).task)
    elif boxes == 0 and spec.weights != SYNTHETIC and takes_images:
        warnings.append(Note("it finds nothing in its example; give --images DIR, so that real boxes are compared."))

    job = job.knowing(cache_parts=registry.program_of(job).finish_loading(context))
    precision = registry.program_of(job).own_precision(workload)
    del workload, output
    file_fits = {}
    for file in onnx_files:
        from harness.worker import given_onnx

        file_fits[file] = given_onnx.fit(registry.program_of(job), file, context)
    fp32_tail, cannot_run = registry.program_of(replace(job, settings=asked.settings)).try_precision(precision, in_fp32)
    products = mixed_precision.HalfProducts()
    computation = _computation(job, products)
    job = job.knowing(fp32_tail=fp32_tail, inner_precision=products.precision)
    if replace(job, settings=asked.settings).judged_precision != asked.settings.precision:
        notes.append(
            f"The model itself computes in {products.precision}, as under autocast, so it is judged at that precision."
        )

    sources = fingerprint.of_sources(watched)
    code = fingerprint.of_values(Path(str(spec.file)).read_bytes()) if spec.origin == "live" else None
    return ModelInfo(
        shapes=shapes,
        batch=batch,
        size=size,
        precision=precision,
        cannot_run=cannot_run,
        peak_mb=stopwatch.peak_mb(),
        libraries=_libraries(environment, path),
        takes_images=takes_images,
        takes_integers=bool(integers([example])),
        has_torchscript=has_torchscript,
        saved_in=saved_in,
        program=job.program,
        file_fits=file_fits,
        cache_digest=digest.of(values, sources, code, computation),
        digest=digest.of(weights, sources),
        inputs=described,
        inputs_digest=inputs_digest,
        data_digest=dataset.digest() if dataset else None,
        options=list(context.taken),
        notes=notes,
        remarks=context.remarks,
        warnings=warnings,
        code_files=sorted(filter(user_code.is_user_code, list(watched))) + context.files,
        read_files=sorted(filter(user_code.is_user_code, list(read))),
    )
