"""Declare every option of `run`, `check`, `explain`, `tune`, `calibrate` and `bisect`, as a field of a dataclass.

A field defines the flag, the keyword of `harness.run`, the key of a suite file, what `--resume` stores and compares,
and a row of docs/reference/commands.md. To add an option, add a field to one of the classes below, and run
`python -m tools.commands_page`. The docstring of `Option`, in `option.py`, explains the arguments of `option()`.

    class           a suite file may set it    its checked value is read from
    RunFields       no                         `RunOptions`, a subclass
    ConfigFields    yes                        `ModelConfig`, a subclass
    LoaderFields    yes                        the field of the same name in `ModelSpec`, which workers get
    SelectionFields no                         nowhere; these options decide what `RunOptions.configs` holds
"""

# ruff: noqa: RUF009  # `option` returns a `dataclasses.field`

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from harness.backends import registry
from harness.core.arguments import Arguments
from harness.core.errors import did_you_mean
from harness.core.mix import CALIBRATIONS, INT8_METHODS
from harness.core.model_spec import DEFAULT_NEW_TOKENS
from harness.core.recipes import PLAIN_NAME
from harness.core.rows import PRECISIONS, RACES
from harness.programs.registry import TASKS
from harness.runner.options import backend_spec, values
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.options.option import (
    CLUSTER,
    DETECTOR,
    LIMITS,
    MODEL,
    TIMING,
    VERIFYING,
    Option,
    option,
    options_of,
)
from harness.runner.options.values import Name

RESUMABLE = ("run", "check", "tune")
_TIMED = (*RACES, "calibrate")
_SEVERAL_MODELS = ("run", "check", "explain")
_MAY_BE_QUICK = (*_SEVERAL_MODELS, "calibrate")
_NOT_BISECT = (*_MAY_BE_QUICK, "tune")

DEFAULT_TIME_BUDGET_S = 90.0
RESOLVE_TIME_BUDGET_S = 600.0
BISECT_TIME_BUDGET_S = 20.0
SEARCH_BUDGET_S = 600.0


@dataclass(frozen=True, kw_only=True)
class SelectionFields:
    """The options that decide which models and backends a run consists of."""

    suite: str | None = option(
        "run a built-in set of models (detection, classification, all, text, generation, pitfalls or gpu), "
        "or the models that FILE.toml lists",
        values.text,
        metavar="SUITE",
        accepts=Name,
        commands=_SEVERAL_MODELS,
    )
    slowdown: float = option(
        "slow one copy of the backend by this much, to test whether the timing detects the slowdown",
        values.share,
        metavar="SHARE",
        accepts=str | float,
        default="5%",
        commands=("calibrate",),
    )
    resume: str | None = option(
        "finish a run that stopped early; give its id, its folder, or 'latest' for the newest unfinished run",
        values.text,
        group=LIMITS,
        metavar="RUN",
        accepts=Name,
        commands=RESUMABLE,
    )


@dataclass(frozen=True, kw_only=True)
class LoaderFields:
    """The per-model options that a worker needs in order to load the model and its inputs."""

    batch: int | None = option(
        "put this many examples in each call; give a list to run each batch size",
        functools.partial(values.count, most=65_536),
        metavar="N",
        accepts=int,
        default_text="1, or the batch size of the model's example",
        axis="batch {}".format,
    )
    size: tuple[int, int] | None = option(
        "give the model images of this height and width; give a list to run each size",
        values.size,
        group=MODEL,
        metavar="HxW",
        default_text="each model's usual size",
        axis="{0[0]}x{0[1]}".format,
    )
    dims: Mapping[str, int] = option(
        "set the size of a named input axis, such as length=64; give a list, such as length=16,64,256, to run each "
        "size; repeat the flag for several axes",
        values.dims,
        group=MODEL,
        flag="--dim",
        metavar="NAME=N,...",
        accepts=Mapping[str, Any] | str,
        default=(),
        default_text="the size in the data, or in the model's example",
        repeats=values.dim_words,
    )
    dynamic: bool = option(
        "make one build that takes all the --batch, --size and --dim values, instead of a build for each shape; "
        "examples of several lengths share a build anyway",
        values.switch,
        group=MODEL,
        accepts=bool,
        default=False,
    )
    end_to_end: bool = option(
        "compile and time a detector's thresholding and NMS as part of the model",
        values.switch,
        group=DETECTOR,
        accepts=bool,
        default=False,
    )
    partial: bool = option(
        "let each backend compile the largest parts of the model that it gets right, and leave the rest in PyTorch",
        values.switch,
        group=MODEL,
        accepts=bool,
        default=False,
    )
    keep: tuple[str, ...] | None = option(
        "leave the modules with these dotted paths in PyTorch; this implies --partial",
        values.names,
        group=MODEL,
        metavar="MODULE,...",
        accepts=str | Sequence[str],
        default_text="none",
    )
    weights: str | None = option(
        "load the model's weights from this checkpoint, or give 'synthetic' to generate weights",
        values.weights,
        metavar="FILE",
        accepts=Name,
        default_text="the model's own weights",
        has_paths=True,
    )
    classes: int | None = option(
        "give the model's last layer this many classes",
        functools.partial(values.count, most=1_000_000),
        group=MODEL,
        metavar="N",
        accepts=int,
        default_text="as many as the weights have",
    )
    score: float | None = option(
        "drop detections whose score is below this threshold",
        values.fraction,
        group=DETECTOR,
        metavar="S",
        accepts=float,
        default_text="each detector's own threshold",
    )
    iou: float | None = option(
        "let NMS drop a box whose IoU with a higher-scoring box is above this threshold",
        values.fraction,
        group=DETECTOR,
        metavar="S",
        accepts=float,
        default_text="each detector's own threshold",
    )
    max_boxes: int | None = option(
        "keep at most this many boxes for each image",
        functools.partial(values.count, most=1_000_000),
        group=DETECTOR,
        metavar="N",
        accepts=int,
        default_text="each detector's own limit",
    )
    data: str | None = option(
        "verify, time and calibrate on your own examples: a file or a folder of texts (.txt, .csv, .jsonl), named "
        "tensors (.npz, .safetensors, .pt), sounds or images",
        values.existing,
        metavar="PATH",
        accepts=Name,
        default_text="the model's example",
        has_paths=True,
    )
    task: str | None = option(
        f"say what the model does ({', '.join(TASKS)}), or give a FILE.py that defines metric(expected, actual); "
        "a reduced precision is judged by the task's metric, 'generate' times a whole generation, "
        "and 'train' a training step",
        values.task,
        group=VERIFYING,
        metavar="TASK",
        accepts=Name,
        default_text="the model's own task, if that is known",
        has_paths=True,
    )
    outputs: tuple[str, ...] | None = option(
        "verify, build, time and save only the outputs with these names, or give 'all' to keep every output",
        values.names,
        group=VERIFYING,
        metavar="NAME,...",
        accepts=str | Sequence[str],
        default_text="those that the model's task reads, or all if it has no task",
    )
    images: str | None = option(
        "verify and time on the JPEG, PNG and WebP images in this folder",
        values.existing,
        group=MODEL,
        metavar="DIR",
        accepts=Name,
        default_text="synthetic images",
        has_paths=True,
    )
    labels: str | None = option(
        "measure each backend's accuracy against these labels: a CSV or JSONL file, a COCO JSON file, or a folder "
        "with a subfolder for each class",
        values.existing,
        group=MODEL,
        metavar="PATH",
        accepts=Name,
        has_paths=True,
    )


@dataclass(frozen=True, kw_only=True)
class ConfigFields:
    """The per-model options that the model's loader does not need."""

    backends: tuple[BackendSpec, ...] = option(  # in a `ModelConfig`, the baseline comes first
        "run this backend: a name from 'torchderby list', NAME==VERSION to download and run that release, "
        "NAME@PYTHON to run the compiler in another environment, your own FILE.py, or a FILE.onnx to check against "
        "the model; repeat the flag for several backends, or give 'all' for the backends that are installed",
        backend_spec.check,
        flag="--backend",
        metavar="B",
        accepts=Name,
        default=(),
        default_text=f"{', '.join(registry.DEFAULT)}; for tune, openvino too; for calibrate, eager",
        repeats=values.as_list,
        has_paths=True,
    )
    options: Mapping[str, Any] = option(
        "pass a setting to one backend, such as tensorrt.workspace_mb=3000; repeat the flag for several settings",
        backend_spec.check_options,
        flag="--option",
        metavar="B.NAME=VALUE",
        accepts=Mapping[str, Any] | str,
        default=(),
        repeats=backend_spec.option_words,
        has_paths=True,
    )
    recipe: str = option(
        "choose how each compiler is set up: 'best' uses torchderby's additions, and 'plain' follows the compiler's "
        "own documentation without them",
        functools.partial(values.one_of, choices=("best", PLAIN_NAME)),
        metavar="best|plain",
        default="best",
    )
    threads: int = option(
        "give every backend this many CPU threads; give a list to run each count",
        functools.partial(values.count, most=1024),
        metavar="N",
        accepts=int,
        default_text="the number of CPUs that this process may use",
        axis=lambda threads: "1 thread" if threads == 1 else f"{threads} threads",
    )
    precision: str | None = option(  # None until the device is known
        f"build in this precision: {', '.join(PRECISIONS)}; give a list to run each precision",
        functools.partial(values.one_of, choices=PRECISIONS),
        metavar="P",
        default_text="fp32; on CUDA, fp32,tf32,fp16; for tune, those that the device has",
        axis=str,
    )
    keep_float: tuple[str, ...] | None = option(
        "at int8, fp16 and bf16, leave the modules with these dotted paths in fp32",
        values.names,
        group=MODEL,
        metavar="MODULE,...",
        accepts=str | Sequence[str],
        default_text="none",
    )
    int8_method: str | None = option(
        "choose what int8 quantises: 'static' the layers and the operators between them, 'layers' the layers and "
        "only those operators that convolutions need, 'dynamic' the linear layers with the ranges of each call, and "
        "'weights' only the weights",
        functools.partial(values.one_of, choices=INT8_METHODS),
        group=MODEL,
        metavar="METHOD",
        default_text="static, or dynamic where that suits the model and the backend",
    )
    calibration: str | None = option(
        "choose the range of each int8 activation: 'minmax' covers every calibrating call, and 'mean' is the mean of "
        "the calls' ranges",
        functools.partial(values.one_of, choices=CALIBRATIONS),
        group=MODEL,
        metavar="minmax|mean",
        default_text="minmax",
    )
    new_tokens: int | None = option(  # the model gets the count in `ModelSpec.dims`
        "with --task generate, generate this many tokens in each call; give a list to run each count",
        functools.partial(values.count, most=65_536),
        group=MODEL,
        metavar="N",
        accepts=int,
        default_text=str(DEFAULT_NEW_TOKENS),
        axis=str,
    )
    tolerance: float | None = option(
        "allow this much relative error in the outputs, such as 1e-3",
        values.share,
        group=VERIFYING,
        metavar="SHARE",
        accepts=str | float,
        default_text="derived from eager's own error",
    )
    int8_budget: float | None = option(
        "let int8, or any precision that tune tries, lose this much accuracy, such as 2%",
        functools.partial(values.share, zero=True),
        group=VERIFYING,
        metavar="SHARE",
        accepts=str | float,
        default_text="5%; 10% for boxes or tokens; with --labels, 1 point of top-1 accuracy or mAP",
    )


@dataclass(frozen=True, kw_only=True)
class RunFields:
    """The options that apply to the whole run."""

    device: str | None = option(  # "cpu" or "cuda"; None until the default is known
        "run on this device: cpu, cuda, or cuda:N to choose among several GPUs",
        lambda _, value: values.device(value)[0],
        metavar="DEVICE",
        default_text="cuda if there is a GPU, otherwise cpu",
    )
    quick: bool = option(
        "use small images and time only briefly, which gives no verdict on speed",
        values.switch,
        commands=_MAY_BE_QUICK,
        accepts=bool,
        default=False,
    )
    inputs: int | None = option(
        "verify on this many inputs, counting the model's example",
        values.input_count,
        group=VERIFYING,
        metavar="N",
        accepts=int,
        default_text="8, or fewer if the example is large",
    )
    resolve: float | None = option(
        "keep timing until each 95% confidence interval is within this share of its centre, such as 2%",
        values.share,
        group=TIMING,
        metavar="SHARE",
        accepts=str | float,
        commands=_TIMED,
    )
    max_latency_ms: float | None = option(
        "name the setting with the highest throughput whose p90 latency is within this time, such as 20ms; "
        "exit with status 1 if no setting is fast enough",
        values.milliseconds,
        group=TIMING,
        name="max_latency",
        metavar="TIME",
        accepts=str | float,
        commands=RACES,
    )
    time_budget_s: float = option(
        "stop timing each model after about this many seconds; for tune, stop the search after this many",
        values.seconds,
        group=TIMING,
        name="budget",
        metavar="SECONDS",
        accepts=float,
        default_text=f"{DEFAULT_TIME_BUDGET_S:g}, or {RESOLVE_TIME_BUDGET_S:g} with --resolve; for bisect, "
        f"{BISECT_TIME_BUDGET_S:g} for the first timing of each step; for tune, {SEARCH_BUDGET_S:g}",
        commands=(*_TIMED, "bisect"),
    )
    timeout_s: float = option(
        "fail a backend whose export, build or other stage takes longer than this",
        values.seconds,
        group=LIMITS,
        name="timeout",
        metavar="SECONDS",
        accepts=float,
        default=1200,
        may_change_on_resume=True,
    )
    memory_limit_mb: float | None = option(
        "fail a backend that uses more than this much memory, such as 8GB, counting the compilers that it starts",
        values.megabytes,
        group=LIMITS,
        name="memory_limit",
        metavar="SIZE",
        accepts=str | float,
        may_change_on_resume=True,
    )
    results: Path = option(
        "keep runs in this folder",
        values.writable_folder,
        group=LIMITS,
        metavar="DIR",
        accepts=Name,
        default="results",
        has_paths=True,
    )
    reports: Path = option(
        "write HTML pages to this folder",
        values.writable_folder,
        group=LIMITS,
        metavar="DIR",
        accepts=Name,
        default="reports",
        commands=_NOT_BISECT,
        has_paths=True,
        may_change_on_resume=True,
    )
    cache: Path = option(
        "keep exports, reference outputs and builds in this folder",
        values.writable_folder,
        group=LIMITS,
        metavar="DIR",
        accepts=Name,
        default=functools.partial(user_cache_path, "torchderby"),
        default_text="torchderby in the user's cache folder",
        has_paths=True,
        may_change_on_resume=True,
    )
    cache_limit_mb: float = option(
        "prune the cache to this size",
        values.megabytes,
        group=LIMITS,
        name="cache_limit",
        metavar="SIZE",
        accepts=str | float,
        default="20GB",
        variable="TORCHDERBY_CACHE_LIMIT",
        may_change_on_resume=True,
    )
    lock: Path = option(
        "use this lock file, which keeps runs on one machine from disturbing each other's timing",
        values.writable_file,
        group=LIMITS,
        metavar="FILE",
        accepts=Name,
        default="/tmp/torchderby.lock",  # $TMPDIR can differ between users, who must share this file
        variable="TORCHDERBY_LOCK",
        has_paths=True,
        may_change_on_resume=True,
    )
    cluster: str | None = option(
        "run on the Ray cluster whose head is at HOST:PORT, or give 'auto' for the cluster that runs on this machine",
        values.address,
        group=CLUSTER,
        metavar="ADDRESS",
        commands=_SEVERAL_MODELS,
        may_change_on_resume=True,
    )
    on_each: bool = option(
        "choose where a cluster runs each model: 'once' uses any one node, and 'each' uses every type of machine",
        values.on_each,
        group=CLUSTER,
        name="on",
        metavar="WHERE",
        default_text="once",
        commands=_SEVERAL_MODELS,
    )


# Each of these dictionaries maps an option's name to its `Option`. --help lists the options in the order of OPTIONS.
LOADER = options_of(LoaderFields)
CONFIG = options_of(ConfigFields)
RUN_WIDE = options_of(RunFields)
PER_MODEL = LOADER | CONFIG  # in the order in which a title names the axes
OPTIONS = options_of(SelectionFields) | CONFIG | LOADER | RUN_WIDE


def taken_by(command: str) -> dict[str, Option]:
    """Return the options that this command accepts, by name."""
    return {name: option for name, option in OPTIONS.items() if command in option.commands}


def supplied(command: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that the user set, dropping None, False and empty collections, which mean "not given".

    Raise `TypeError` for a keyword that the command does not accept.
    """
    accepted_names = ["models", *taken_by(command)]
    for name in arguments:
        if name not in accepted_names:
            hint = did_you_mean(name, accepted_names) or f"the keywords are {', '.join(accepted_names)}"
            raise TypeError(f"{command}() got an unexpected keyword argument {name!r}: {hint}")
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and value is not False and value not in ((), [], {})
    }


def as_arguments(keywords: Mapping[str, Any]) -> Arguments:
    """Return the models and flags that do the same as these keywords. Filter the keywords with `given` first."""
    models = list(map(str, values.as_list(keywords.get("models", ()))))
    changed = (option for name, option in OPTIONS.items() if name in keywords and keywords[name] != option.default)
    return Arguments(models, [flag for option in changed for flag in option.as_flags(keywords[option.name])])
