"""Expand each model's lists of batches, sizes, threads and precisions into a `ModelConfig` for each combination.

An option that takes such a list is called an axis.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.backends import registry as backends_registry
from harness.core.errors import BadInput
from harness.core.mix import DYNAMIC, MIXED_PRECISIONS, WEIGHTS, Mix
from harness.core.model_spec import BATCH, NEW_TOKENS, SYNTHETIC, ModelSpec
from harness.models import spec
from harness.programs import registry
from harness.programs.registry import TASKS
from harness.runner.host import machine
from harness.runner.options import backend_spec, schema, values
from harness.runner.options.backend_spec import BackendSpec, names_a_file
from harness.runner.options.option import Option

_DEFAULT_PRECISIONS = {"cpu": ("fp32",), "cuda": ("fp32", "tf32", "fp16")}
# The options that apply only at some precisions, each with those precisions.
NEEDED_PRECISIONS = {
    "int8_budget": ("int8",),
    "int8_method": ("int8",),
    "calibration": ("int8",),
    "keep_float": MIXED_PRECISIONS,
}
_DIM = "dims/"  # the prefix that tells an axis of --dim from the options' own axes
_AXES = {name: option.axis for name, option in schema.PER_MODEL.items() if option.axis}


@dataclass(frozen=True)
class ModelChoice:
    """A model with the options that were given for it, before its lists are expanded."""

    model: ModelSpec
    option_values: Mapping[str, Any]  # checked values, by the option's name

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelChoice":
        """Return a copy with these option values. A table, such as `options`, is merged with the existing table."""
        merged = {**self.option_values, **overrides}
        for name, value in overrides.items():
            if isinstance(value, Mapping):
                merged[name] = {**self.option_values.get(name, {}), **value}
        return ModelChoice(self.model, merged)

    def value(self, name: str) -> Any:
        """Return the option's value for this model, or the option's default if the user gave no value."""
        return self.option_values[name] if name in self.option_values else schema.PER_MODEL[name].from_argument(None)

    def axes(self) -> dict[str, list[Any]]:
        """Return the values on each axis, in the order in which a title names the axes.

        An axis that the user did not set has the values [None]. An axis of --dim has the key "dims/NAME".
        """
        axes = {name: self.value(name) or [None] for name in _AXES}
        dims = dict(self.value("dims"))
        if BATCH in dims:
            if axes[BATCH] != [None]:
                raise BadInput("--batch and --dim batch set the same axis; give only one of them")
            axes[BATCH] = schema.PER_MODEL[BATCH].from_argument(dims.pop(BATCH))
        if (counts := axes.pop(NEW_TOKENS)) != [None]:
            dims[NEW_TOKENS] = counts
        shape = {name: axes.pop(name) for name in (BATCH, "size")}
        return shape | {f"{_DIM}{name}": sizes for name, sizes in dims.items()} | axes


def _paths(holder: object, options: Mapping[str, Option]) -> dict[str, str]:
    """Return the attributes of `holder` that are among these options and hold a single path, by attribute name."""
    candidates = {
        option.attribute: getattr(holder, option.attribute) for option in options.values() if option.has_paths
    }
    return {
        name: path for name, path in candidates.items() if isinstance(path, str) and path not in (SYNTHETIC, *TASKS)
    }


def _model_paths(model: ModelSpec) -> dict[str, str]:
    """Return the fields of the spec that hold the path of a user's file or folder, by field name."""
    paths = _paths(model, schema.LOADER)
    if model.file:
        paths["file"] = model.file
    if model.target == model.file:
        paths["target"] = model.target
    return paths


@dataclass(frozen=True, kw_only=True)
class ModelConfig(schema.ConfigFields):
    """A model at a single batch, size, number of threads and precision. The base class declares its options."""

    base_title: str  # the model's name, and the values other than the precision that differ between its configs
    names_precision: bool  # whether the title ends with the precision, because the model's configs differ in it
    model: ModelSpec
    threads_asked: bool  # whether the user set `threads`; otherwise it is the number of usable CPUs
    precision_asked: bool  # whether the user set `precision`; otherwise it is a default of the device
    has_build_shape: bool  # whether builds are made at this config's shape; with --dynamic, other shapes reuse them

    @property
    def title(self) -> str:
        return f"{self.base_title}, {self.precision}" if self.names_precision else self.base_title

    @property
    def heat(self) -> str | None:
        """Return the comparison group for the stored `heat` column: the title, or None if that is the model's name."""
        return None if self.title == self.model.name else self.title

    @property
    def build_group(self) -> tuple[object, ...]:
        """Return a key that is equal for the configs that share their builds."""
        return (self.model.name, self.threads, self.precision) if self.model.dynamic else (self.title,)

    @property
    def mix(self) -> Mix:
        return Mix(self.int8_method, self.calibration, self.keep_float or ())

    @property
    def onnx_files(self) -> list[str]:
        """Return the paths of the ONNX files that were given as backends."""
        return [backend.file for backend in self.backends if backend.file and backend.is_onnx_file]

    @property
    def files(self) -> list[str]:
        """Return the paths of the user's files and folders: the model, its weights and data, and backend files."""
        paths = _model_paths(self.model) | _paths(self, schema.CONFIG)
        return [*paths.values(), *(backend.file for backend in self.backends if backend.file)]

    def moved(self, move: Callable[[str], str], pythons: bool) -> "ModelConfig":
        """Return a copy in which the path of each of the user's files is replaced by `move(path)`.

        If `pythons` is true, the paths of the backends' interpreters are replaced too.
        """

        def move_all(paths: Mapping[str, str]) -> dict[str, Any]:
            return {name: move(path) for name, path in paths.items()}

        backends = []
        for backend in self.backends:
            if backend.file:
                backend = replace(backend, file=move(backend.file))
            if backend.python and pythons:
                backend = replace(backend, python=move(backend.python))
            backends.append(backend)
        return replace(
            self,
            model=replace(self.model, **move_all(_model_paths(self.model))),
            backends=tuple(backends),
            options={name: move(value) if names_a_file(name) else value for name, value in self.options.items()},
            **move_all(_paths(self, schema.CONFIG)),
        )

    def on(self, device: str, defaults: Sequence[str] = ()) -> Iterator["ModelConfig"]:
        """Yield this config if it has a precision, and otherwise a copy for each of `defaults` or the device's."""
        precisions = (self.precision,) if self.precision else defaults or _DEFAULT_PRECISIONS[device]
        for precision in precisions:
            yield replace(self, precision=precision, names_precision=self.names_precision or len(precisions) > 1)


def _backends(choice: ModelChoice, slowdown: float | None) -> tuple[BackendSpec, ...]:
    baseline = registry.for_model(choice.model).baseline
    if slowdown is None:
        return backend_spec.with_baseline(choice.value("backends"), baseline)
    return backend_spec.for_calibration(choice.value("backends"), baseline, slowdown)


def _middle(axis: Sequence[Any]) -> Any:
    """Return the upper median of the axis's values, ordering image sizes by area.

    This avoids the smallest of several values, which could be 1. Exporters treat a length of 1 as a constant.
    """
    return sorted(axis, key=lambda value: math.prod(value) if isinstance(value, tuple) else value)[len(axis) // 2]


def _require_few_pixels(model: ModelSpec) -> None:
    if model.size and (pixels := (model.batch or 1) * math.prod(model.size)) > values.MOST_PIXELS:
        raise BadInput(
            f"{model.name} would get {pixels:,} pixels in one call, and the limit is {values.MOST_PIXELS:,}; "
            "lower the batch or the size"
        )


def _title_words(axis: str, value: Any) -> str:
    return _AXES[axis](value) if axis in _AXES else f"{axis.removeprefix(_DIM)} {value}"


def _configs(choice: ModelChoice, backends: tuple[BackendSpec, ...], quick: bool) -> Iterator[ModelConfig]:
    """Yield a config for each combination of the values on the model's axes."""
    axes = choice.axes()
    shape_axes = [name for name in axes if name in (BATCH, "size") or name.startswith(_DIM)]
    has_data = choice.value("data") or (choice.value("labels") and not choice.value("images"))
    if choice.value("dynamic") and not has_data and all(len(axes[name]) == 1 for name in shape_axes):
        raise BadInput(
            f"--dynamic needs several shapes for {choice.model.name}, such as --batch 1,6,12 or --dim length=16,256"
        )
    common = {name: choice.value(name) for name in schema.PER_MODEL}
    for combination in itertools.product(*axes.values()):
        selected = common | dict(zip(axes, combination, strict=True))
        selected["dims"] = {name.removeprefix(_DIM): selected[name] for name in axes if name.startswith(_DIM)}
        for_loader = {option.attribute: selected[name] for name, option in schema.LOADER.items()}
        model = spec.with_defaults(registry.complete_spec(replace(choice.model, quick=quick, **for_loader)))
        _require_few_pixels(model)
        for_config = {option.attribute: selected[name] for name, option in schema.CONFIG.items()}
        for_config[NEW_TOKENS] = model.dims.get(NEW_TOKENS)
        for_config |= {"backends": backends, "threads": selected["threads"] or machine.usable_threads()}
        varied = [_title_words(name, selected[name]) for name in axes if len(axes[name]) > 1 and name != "precision"]
        yield ModelConfig(
            base_title=", ".join([model.name, *varied]),
            names_precision=len(axes["precision"]) > 1,
            model=model,
            threads_asked=selected["threads"] is not None,
            precision_asked=selected["precision"] is not None,
            has_build_shape=not model.dynamic or all(selected[name] == _middle(axes[name]) for name in shape_axes),
            **for_config,
        )


def _require_effect(configs: Sequence[ModelConfig], verb: str) -> None:
    """Raise `BadInput` if --option, or an option of a reduced precision, was given but would apply to no case."""
    for option in dict.fromkeys(option for config in configs for option in config.options):
        backends = (backend for config in configs if option in config.options for backend in config.backends)
        if not any(backend.is_meant_by(option) for backend in backends):
            raise BadInput(f"--option {option} is for {option.partition('.')[0]!r}, which is not among the backends")
    for name, needed in NEEDED_PRECISIONS.items():
        precisions = {config.precision for config in configs if getattr(config, name) is not None}
        if name == "int8_budget" and (verb == "tune" or any(config.onnx_files for config in configs)):
            continue
        if precisions and precisions.isdisjoint(needed) and not (verb == "tune" and None in precisions):
            flag = schema.OPTIONS[name].flag
            raise BadInput(f"{flag} would change nothing without --precision {' or '.join(needed)}")
    if any(config.calibration and config.int8_method in (DYNAMIC, WEIGHTS) for config in configs):
        raise BadInput(f"--calibration would change nothing, since {DYNAMIC} and {WEIGHTS} have no fixed ranges")


def _require_single_values(choice: ModelChoice, verb: str, *swept: str) -> None:
    """Raise `BadInput` if an axis other than those in `swept` has several values."""
    for name, axis in choice.axes().items():
        if len(axis) > 1 and name not in swept:
            raise BadInput(f"{verb} takes one value for {schema.OPTIONS[name.partition('/')[0]].flag}")


def _for_calibration(choice: ModelChoice) -> ModelChoice:
    """Return the choice with fp32 as its default precision."""
    _require_single_values(choice, "calibrate")
    return ModelChoice(choice.model, {"precision": ["fp32"], **choice.option_values})


def _for_tuning(choice: ModelChoice) -> ModelChoice:
    """Return the choice with the backends that `tune` tries by default. Raise `BadInput` if it cannot be tuned."""
    _require_single_values(choice, "tune", "precision")
    if not any(map(choice.value, ("data", "images", "labels"))):
        raise BadInput("tune needs real examples to calibrate, search and judge on; give --data PATH or --images DIR")
    if any(backend.is_onnx_file for backend in choice.value("backends")):
        raise BadInput("tune cannot change an ONNX file that is given as a backend; give it as the MODEL")
    defaults = [*map(BackendSpec.plain, backends_registry.DEFAULT), BackendSpec.plain("openvino")]
    return ModelChoice(choice.model, {"backends": defaults, **choice.option_values})


def expand(choices: Sequence[ModelChoice], verb: str, quick: bool, slowdown: float | None) -> tuple[ModelConfig, ...]:
    """Return the configs of all the models. `slowdown` is None except for `calibrate`."""
    backend_spec.require_distinct("model", [choice.model.name for choice in choices])
    if adapt := {"calibrate": _for_calibration, "tune": _for_tuning}.get(verb):
        choices = list(map(adapt, choices))
    pairs = [(choice, _backends(choice, slowdown)) for choice in choices]
    distinct = {(backend.name, backend.file, backend.python) for _, backends in pairs for backend in backends}
    backend_spec.require_distinct("backend", [name for name, *_ in distinct])
    cases = sum(len(backends) * math.prod(map(len, choice.axes().values())) for choice, backends in pairs)
    if cases > values.MOST_CASES:
        raise BadInput(
            f"this run would have {cases:,} cases, and the limit is {values.MOST_CASES:,}; split it into several runs"
        )
    configs = tuple(config for choice, backends in pairs for config in _configs(choice, backends, quick))
    _require_effect(configs, verb)
    return configs


def with_onnx_precisions(precisions: Mapping[str, str], configs: Sequence[ModelConfig]) -> tuple[ModelConfig, ...]:
    """Return the configs, rearranged so that each ONNX file given as a backend runs only at the file's own precision.

    `precisions` maps each file's backend name to the file's precision. A config is added for a precision that has
    none. The other backends keep the precisions that they had, and the baseline runs in every config.
    """
    groups: dict[str, list[ModelConfig]] = {}
    for config in configs:
        groups.setdefault(config.base_title, []).append(config)
    rearranged: list[ModelConfig] = []
    for group in groups.values():
        baseline, *contenders = dict.fromkeys(backend for config in group for backend in config.backends)
        if not any(backend.name in precisions for backend in contenders):
            rearranged += group
            continue
        compiled_precisions = [
            str(config.precision)
            for config in group
            if any(backend.name not in precisions for backend in config.backends[1:])
        ]
        all_precisions = list(
            dict.fromkeys(
                [
                    *compiled_precisions,
                    *(precisions[backend.name] for backend in contenders if backend.name in precisions),
                ]
            )
        )
        for precision in all_precisions:
            runs_at = {
                backend: [precisions[backend.name]] if backend.name in precisions else compiled_precisions
                for backend in contenders
            }
            backends = [backend for backend in contenders if precision in runs_at[backend]]
            rearranged.append(
                replace(
                    group[0],
                    names_precision=len(all_precisions) > 1,
                    precision=precision,
                    precision_asked=True,
                    backends=(baseline, *backends),
                )
            )
    return tuple(rearranged)
