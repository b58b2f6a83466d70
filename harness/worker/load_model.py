"""Load a model, store its snapshot for later workers, and check that it runs its example."""

import os
import secrets
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.core import digest, user_code
from harness.core.backend import Shapes
from harness.core.errors import BadInput, first_few
from harness.core.job import Job
from harness.core.model_spec import ORIGINS_WITH_EXAMPLE, SYNTHETIC
from harness.core.notes import Note
from harness.core.protocol import DYNAMO, FileFit, ModelInfo
from harness.core.scope import InputRange, Scope
from harness.core.tensors import detections
from harness.core.tensors.shapes import integers
from harness.core.workload import Workload
from harness.data import imaging
from harness.models import (
    axes,
    batch_axes,
    custom_operators,
    fingerprint,
    fixed_arguments,
    half_weights,
    inputs,
    layers,
    mixed_precision,
    outputs,
    script,
    snapshot,
    training_signs,
)
from harness.models.custom_operators import CustomCalls
from harness.models.dataset import Dataset
from harness.models.fingerprint import OpTrace
from harness.models.load_context import LoadContext
from harness.models.restoring import configure_torch, fresh_workload, save_layout
from harness.programs import loading, registry
from harness.results import files
from harness.verify import arrays
from harness.verify.dataset_check import DatasetCheck
from harness.worker import counted_outputs, stopwatch

# Each of these libraries takes a second or more to import, and a process can safely fork after importing it.
_SLOW_IMPORTS = (DYNAMO, "torchvision", "timm", "transformers.modeling_utils")
# Importing those libraries sets these environment variables.
_SET_BY_IMPORTS = {"TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}


def _libraries_to_preload(environment: Mapping[str, str], path: tuple[str, ...]) -> list[str] | None:
    """Return the slow libraries that the model imported, which a fork server may import for later workers.

    `environment` and `path` are the `os.environ` and `sys.path` that this process began with. A library counts only if
    it came from `path`. Return None if the model changed the environment, since a library may read it while being
    imported.
    """
    if {name for name, _ in os.environ.items() ^ environment.items()} - _SET_BY_IMPORTS:
        return None
    return [name for name in _SLOW_IMPORTS if str(getattr(sys.modules.get(name), "__file__", "")).startswith(path)]


def _require_dense_inputs(workload: Workload) -> None:
    """Raise `BadInput` if an input tensor is sparse or nested.

    Test inputs are made by changing the example's values in place, and exported files take only dense tensors.
    """
    for _, path, leaf in inputs.arguments_of(workload):
        if isinstance(leaf, torch.Tensor) and (leaf.layout != torch.strided or leaf.is_nested):
            layout = "nested" if leaf.is_nested else str(leaf.layout).removeprefix("torch.")
            raise BadInput(
                f"its input {path} is a {layout} tensor, and only dense inputs can be verified; "
                "pass dense tensors, and make that tensor from them inside forward"
            )


def _batch_and_size(workload: Workload, axis_names: axes.Names) -> tuple[int | None, str | None]:
    """Return the example's batch size and its image size as "HEIGHTxWIDTH". Each is None if there is none."""
    example = inputs.example_of(workload)
    shapes = [tuple(tensor.shape) for tensor in example]
    if inputs.takes_image_list(workload):
        return imaging.capacity(example, True), "{}x{}".format(*shapes[0][1:])
    size = next((f"{shape[2]}x{shape[3]}" for shape in shapes if len(shape) == 4), None)
    named_batch_axes = axes.batch_of(axis_names)
    pairs = zip(
        shapes, batch_axes.leading(example) if set(named_batch_axes) == {None} else named_batch_axes, strict=True
    )
    return next((shape[axis] for shape, axis in pairs if axis is not None), None), size


def _weights_digest(workload: Workload) -> str:
    """Return a hash of the class names of the model's layers and of its weights."""
    classes = [type(layer).__name__ for layer in workload.module.modules()]
    return fingerprint.of_values([classes, snapshot.weights(workload.module)])


def _holds_detections(output: Any) -> bool:
    """Return whether the output is a list of dicts of boxes, scores and labels, as torchvision's detectors give."""
    items = output if isinstance(output, list | tuple) else ()
    return bool(items) and all(
        isinstance(item, Mapping) and all(item.get(key) is not None for key in ("boxes", "scores", "labels"))
        for item in items
    )


def _count_boxes(workload: Workload, output: Any) -> int | None:
    """Return the number of boxes that this output leads to, or None if the model is not a detector."""
    if workload.postprocess is None and not _holds_detections(output):
        return None
    try:
        detected = (workload.postprocess or detections.as_found)(output)
    except Exception as error:
        raise BadInput(f"its postprocess raised {script.describe_error(error)}") from error
    return sum(len(image["scores"]) for image in arrays.to_detections(detected))


@contextmanager
def _deterministic() -> Iterator[None]:
    """Make torch deterministic within the block.

    Otherwise cuDNN may choose different kernels in each process, and the terms of a sum may be added in any order.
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


def _computation_digest(job: Job, half_products: mixed_precision.HalfProducts, custom_calls: CustomCalls) -> str:
    """Return a hash of the operators that the model and its post-processing run on the example, and of their results.

    During the same run, `half_products` records whether the model computes in a half precision by itself, and
    `custom_calls` records the calls of its custom operators.
    """
    workload = fresh_workload(job)
    try:
        with _deterministic(), custom_calls, OpTrace() as trace, half_products:
            output = workload.module(*workload.inputs, **workload.kwargs)
            detected = workload.postprocess(output) if workload.postprocess else None
        return digest.of(trace.digest(), fingerprint.of_values([arrays.to_arrays(output), detected]))
    except Exception:  # A random hash ensures that a model that cannot be traced is never taken from the cache.
        traceback.print_exc()
        return secrets.token_hex()


class _Preparation(NamedTuple):
    """What `_prepare` learned about the model as the user gave it."""

    saved_as: half_weights.SavedAs
    axis_names: axes.Names
    notes: list[str]
    was_training: bool  # whether the whole model was switched from training mode


def _prepare(
    job: Job, workload: Workload, context: LoadContext, shared_with: Path | None
) -> tuple[Workload, _Preparation]:
    """Put the workload in fp32 and in eval mode. With `shared_with`, use the module of the job in that folder."""
    _require_dense_inputs(workload)
    workload, saved_as = half_weights.widened(workload)
    axis_names = context.axes or axes.of(workload, find_batch=False)
    if shared_with:
        shared_snapshot = replace(job, folder=shared_with).snapshot_file
        workload = replace(workload, module=snapshot.restore(job.spec, shared_snapshot, "cpu").module)
    configure_torch(job.settings)
    was_training = workload.module.training
    modes = [module.training for module in workload.module.modules()]
    if any(modes):
        workload.module.eval()
    is_switched = modes != [module.training for module in workload.module.modules()]
    notes = ["The model was in training mode, and was switched to eval."] if is_switched else []
    return workload, _Preparation(context.saved_as or saved_as, axis_names, notes, was_training and is_switched)


class _SnapshotFacts(NamedTuple):
    """Describes the workload that `_take_snapshot` stored. It holds no reference to the module or its weights."""

    inputs_digest: str
    workload_digest: str
    weights_digest: str
    example: Sequence[torch.Tensor]
    scope: Scope  # without the outputs, which are not known yet
    batch: int | None
    size: str | None
    takes_images: bool


def _take_snapshot(job: Job, workload: Workload, axis_names: axes.Names) -> _SnapshotFacts:
    """Complete the example, store the workload for later workers, and hash what was stored."""
    inputs_digest = fingerprint.of_values((workload.inputs, dict(workload.kwargs)))[:32]
    # The inputs are hashed first, since another version of torch may complete them with slightly different values.
    workload = registry.program_of(job).complete_example(workload)
    snapshot.save(workload, job.snapshot_file, loading.load)
    # A tokeniser may keep its vocabulary in native code, which the workload's fingerprint cannot read.
    vocabulary: Any = getattr(workload.tokenizer, "get_vocab", dict)()
    workload_digest = digest.of(fingerprint.of_values(workload), vocabulary)
    weights_digest = _weights_digest(workload)
    example = inputs.example_of(workload)
    batch, size = _batch_and_size(workload, axis_names)
    takes_images = inputs.preprocess_of(workload) is not None
    ranges = [
        InputRange(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), list(tensor.shape))
        for name, tensor in zip(inputs.input_names(workload), example, strict=True)
    ]
    scope = Scope(inputs=ranges, fixed=fixed_arguments.of(workload))
    return _SnapshotFacts(inputs_digest, workload_digest, weights_digest, example, scope, batch, size, takes_images)


def _run_example(job: Job, workload: Workload, was_training: bool) -> Any:
    """Run the model on its example, and return the output. Refuse a model that trains without the task for that."""
    with training_signs.refusing_updates(workload):
        try:
            output = workload.module(*workload.inputs, **workload.kwargs)
        except BadInput:
            raise
        except Exception as error:
            training_signs.refuse_if_gradients_help(workload)
            raise BadInput(registry.program_of(job).example_failure(workload, error)) from error
    if was_training:
        training_signs.refuse_loss(workload, output)
    if not arrays.to_arrays(output):
        raise BadInput("it returns no numbers, so there is nothing to compare")
    return output


def _choose_task_and_outputs(
    job: Job, workload: Workload, output: Any, batch: int | None, shared_with: Path | None
) -> Job:
    """Return the job with its task and the outputs that count. `output` has all the outputs of the model's example."""
    job = job.with_facts(outputs=counted_outputs.by_name(job, workload, output))
    box_count = _count_boxes(workload, output)
    if dropped := outputs.dropped_paths(job.program.outputs):
        output = outputs.without(output, dropped)
        try:
            box_count = _count_boxes(workload, output)
        except BadInput as error:
            names = first_few([info.name for info in job.program.outputs if not info.counts])
            raise BadInput(f"its postprocess needs more outputs than were named, and fails without {names}") from error
    job = job.with_facts(is_detector=box_count is not None)
    job = job.with_facts(task=registry.program_of(job).choose_task(workload, output, batch))
    task = registry.program_of(job).task
    return job.with_facts(outputs=counted_outputs.by_task(job, workload, output, task, shared_with))


class _OutputFacts(NamedTuple):
    """What `_check_snapshot` learned by running the model, apart from the facts that it adds to the job."""

    own_precision: str
    has_torchscript: bool
    warnings: list[Note]


def _check_snapshot(
    job: Job,
    stored: _SnapshotFacts,
    context: LoadContext,
    dataset: DatasetCheck | None,
    shared_with: Path | None,
    was_training: bool,
) -> tuple[Job, _OutputFacts]:
    """Restore the snapshot, run its example, and choose the task. Return the job with the facts that this adds."""
    workload = fresh_workload(job)
    has_torchscript = isinstance(workload.module, torch.jit.ScriptModule)
    output = _run_example(job, workload, was_training)
    job = job.with_facts(has_dataset=dataset is not None)
    job = _choose_task_and_outputs(job, workload, output, stored.batch, shared_with)
    workload = outputs.with_counted(workload, job.program.outputs)
    if dropped := outputs.dropped_paths(job.program.outputs):
        output = outputs.without(output, dropped)
    save_layout(output, job.layout_file)
    warnings = dataset.warnings if dataset else []
    box_count = _count_boxes(workload, output)
    if dataset:
        dataset.describe(workload, output, box_count is not None)
        dataset.match_labels(workload, output, registry.program_of(job).task)
    elif box_count == 0 and job.spec.weights != SYNTHETIC and stored.takes_images:
        warnings.append(Note("it finds nothing in its example; give --images DIR, so that real boxes are compared."))
    job = job.with_facts(cache_parts=registry.program_of(job).finish_loading(workload, context))
    return job, _OutputFacts(registry.program_of(job).own_precision(workload), has_torchscript, warnings)


def _fit_onnx_files(
    job: Job, onnx_files: Sequence[str], context: LoadContext, data_shapes: Sequence[Shapes]
) -> dict[str, FileFit]:
    """Match the inputs and outputs of each ONNX file that the user gave as a backend to those of the model."""
    if not onnx_files:
        return {}
    from harness.worker import given_onnx  # It imports ONNX, which is optional.

    program = registry.program_of(job)
    workload = program.workload()
    return {file: given_onnx.fit(program, workload, file, context, data_shapes) for file in onnx_files}


def _inner_precision_notes(job: Job) -> list[str]:
    """Return a note if the model computes at a coarser precision than the job asks for."""
    if job.judged_precision != job.program.inner_precision or job.judged_precision == job.settings.precision:
        return []
    precision = job.program.inner_precision
    return [f"The model itself computes in {precision}, as under autocast, so it is judged at that precision."]


def _with_outputs(scope: Scope, job: Job) -> Scope:
    """Return the scope with the names of the outputs that backends give, and of those that were dropped."""
    described = registry.program_of(job).outputs()
    counted, dropped = ([output.name for output in described if output.counts is counts] for counts in (True, False))
    return replace(scope, outputs=counted, dropped_outputs=dropped)


def _scope_notes(job: Job, scope: Scope) -> list[Note]:
    """Return notes on the outputs that were dropped, and on the arguments that the user's own example fixes."""
    has_fixed = scope.fixed and job.spec.origin in ORIGINS_WITH_EXAMPLE
    return counted_outputs.notes(job, scope.dropped_outputs) + (
        [fixed_arguments.note_on(scope.fixed)] if has_fixed else []
    )


@torch.no_grad()
def load(job: Job, shared_with: Path | None, onnx_files: Sequence[str] = ()) -> ModelInfo:
    """Load the job's model in fp32, store its snapshot, check that it runs, and describe it for the parent.

    If this job shares another job's build, `shared_with` is that job's folder, and its module is used here too.
    `onnx_files` are the ONNX files that the user gave as backends.

    The order of the steps matters. Files are watched before any of the model's code runs, the workload is hashed before
    it runs its example, and each step releases its copy of the weights before the next step restores another.
    """
    original_environment = dict(os.environ)
    original_path = tuple(sys.path)
    requested_settings = job.settings
    context = LoadContext(job.spec)
    executed_files = fingerprint.watch_sources()
    dataset = DatasetCheck(job, context.data, context.remarks) if context.data else None
    opened_files = fingerprint.watch_reading()

    with torch.enable_grad():  # The user's build() may train the model.
        workload = snapshot.on_device(loading.load(context), "cpu")
    job = job.in_fp32().with_facts(kind=registry.for_model(job.spec, workload.task).name)
    workload, prepared = _prepare(job, workload, context, shared_with)
    layers.require_modules(workload.module, requested_settings.mix.keep_float)
    if dataset:
        workload = dataset.with_examples(workload, prepared.axis_names)
    stored = _take_snapshot(job, workload, prepared.axis_names)
    del workload  # The steps below restore their own copies, and the weights must be in memory only once.

    job, checked = _check_snapshot(job, stored, context, dataset, shared_with, prepared.was_training)
    file_fits = _fit_onnx_files(job, onnx_files, context, dataset.shapes if dataset else ())
    requested_program = registry.program_of(replace(job, settings=requested_settings))
    fp32_tail, cannot_run = requested_program.try_precision(checked.own_precision, list(prepared.saved_as.fp32_weights))
    half_products, custom_calls = mixed_precision.HalfProducts(), CustomCalls()
    computation_digest = _computation_digest(job, half_products, custom_calls)
    operator_faults = custom_calls.faults()
    job = job.with_facts(fp32_tail=fp32_tail, inner_precision=half_products.precision)

    scope = _with_outputs(stored.scope, job)
    notes = [*prepared.notes, *_inner_precision_notes(replace(job, settings=requested_settings))]
    sources_digest = fingerprint.of_sources(executed_files)
    live_digest = files.checksum(Path(str(job.spec.file))) if job.spec.origin == "live" else None
    return ModelInfo(
        shapes=tuple(tuple(tensor.shape) for tensor in stored.example),
        scope=scope,
        data_shapes=dataset.shapes if dataset else (),
        examples=dataset.count if dataset else None,
        split=Dataset.read(job).split_sizes() if dataset else {},
        batch=stored.batch,
        size=stored.size,
        precision=checked.own_precision,
        cannot_run=cannot_run,
        peak_mb=stopwatch.peak_mb(),
        libraries=_libraries_to_preload(original_environment, original_path),
        takes_images=stored.takes_images,
        takes_integers=bool(integers([stored.example])),
        has_torchscript=checked.has_torchscript,
        saved_in=prepared.saved_as.precision,
        revision=context.revision,
        program=job.program,
        file_fits=file_fits,
        cache_digest=digest.of(stored.workload_digest, sources_digest, live_digest, computation_digest),
        digest=digest.of(stored.weights_digest, sources_digest),
        inputs=[f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in stored.example],
        inputs_digest=stored.inputs_digest,
        data_digest=dataset.digest() if dataset else None,
        options=list(context.taken),
        notes=[*map(Note, notes), *_scope_notes(job, scope)],
        remarks=context.remarks,
        warnings=[*checked.warnings, *custom_operators.warnings(operator_faults)],
        operator_faults=operator_faults,
        code_files=sorted(filter(user_code.is_user_code, list(executed_files))) + context.files,
        read_files=sorted(filter(user_code.is_user_code, list(opened_files))),
    )
