"""Expands each model's lists of batches, sizes, threads and precisions into one `ModelConfig` for each combination."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.core.errors import BadInput
from harness.core.model_spec import BATCH, NEW_TOKENS, SYNTHETIC, ModelSpec
from harness.models import spec
from harness.programs import registry
from harness.programs.registry import TASKS
from harness.runner.host import machine
from harness.runner.options import backend_spec, schema, values
from harness.runner.options.backend_spec import BackendSpec, names_a_file
from harness.runner.options.option import Option

_DEFAULT_PRECISIONS = {"cpu": ("fp32",), "cuda": ("fp32", "tf32", "fp16")}
_DIM = "dims/"
_AXES = {name: option.axis for name, option in schema.PER_MODEL.items() if option.axis}


@dataclass(frozen=True)
class ModelChoice:
    """A model with the options that were given for it, before its lists are expanded."""

    model: ModelSpec
    given: Mapping[str, Any]  # checked values, by the option's name

    def overridden(self, given: Mapping[str, Any]) -> "ModelChoice":
        """With these values in place of its own. Tables, such as `options`, are merged."""
        merged = {**self.given, **given}
        for name, value in given.items():
            if isinstance(value, Mapping):
                merged[name] = {**self.given.get(name, {}), **value}
        return ModelChoice(self.model, merged)

    def value(self, name: str) -> Any:
        return self.given[name] if name in self.given else schema.PER_MODEL[name].from_argument(None)

    def axes(self) -> dict[str, list[Any]]:
        """The values of each option that takes a list, in the order of a title. One that has none has [None].

        An axis of --dim is "dims/NAME".
        """
        found, dims = {name: self.value(name) or [None] for name in _AXES}, dict(self.value("dims"))
        if BATCH in dims:
            if found[BATCH] != [None]:
                raise BadInput("--batch and --dim batch are one axis; give one")
            found[BATCH] = schema.PER_MODEL[BATCH].from_argument(dims.pop(BATCH))
        if (counts := found.pop(NEW_TOKENS)) != [None]:
            dims[NEW_TOKENS] = counts
        shape = {name: found.pop(name) for name in (BATCH, "size")}
        return shape | {f"{_DIM}{name}": sizes for name, sizes in dims.items()} | found


def _paths(holder: object, options: Mapping[str, Option]) -> dict[str, str]:
    """The values of those options that name one file or folder, by attribute."""
    found = {option.attribute: getattr(holder, option.attribute) for option in options.values() if option.has_paths}
    return {name: path for name, path in found.items() if isinstance(path, str) and path not in (SYNTHETIC, *TASKS)}


def _model_paths(model: ModelSpec) -> dict[str, str]:
    found = _paths(model, schema.LOADER)
    if model.file:
        found["file"] = model.file
    if model.target == model.file:
        found["target"] = model.target
    return found


@dataclass(frozen=True, kw_only=True)
class ModelConfig(schema.ConfigFields):
    """One model at one batch, size, number of threads and precision. Its base class has its options."""

    base_title: str  # the model's name, and the values other than the precision that differ between its configs
    names_precision: bool  # whether its configs differ in precision, so that the title ends with that
    model: ModelSpec
    threads_asked: bool  # if not, `threads` is as many as the machine has
    precision_asked: bool
    has_build_shape: bool  # the build is made for its shape; with --dynamic, the other shapes reuse that build

    @property
    def title(self) -> str:
        return f"{self.base_title}, {self.precision}" if self.names_precision else self.base_title

    @property
    def heat(self) -> str | None:
        """The stored `heat` column: the title, if it says more than the model's name."""
        return None if self.title == self.model.name else self.title

    @property
    def build_group(self) -> tuple[object, ...]:
        """A key that is equal for the configs that share their builds."""
        return (self.model.name, self.threads, self.precision) if self.model.dynamic else (self.title,)

    @property
    def onnx_files(self) -> list[str]:
        """Those that were given as backends."""
        return [one.file for one in self.backends if one.file and one.file.lower().endswith(".onnx")]

    @property
    def files(self) -> list[str]:
        """The user's files and folders that it names: the model, its weights and data, and FILE.py backends."""
        named = _model_paths(self.model) | _paths(self, schema.CONFIG)
        return [*named.values(), *(backend.file for backend in self.backends if backend.file)]

    def moved(self, move: Callable[[str], str], pythons: bool) -> "ModelConfig":
        """With `move(path)` for the path of each of the user's files, and if `pythons`, of each interpreter."""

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

    def on(self, device: str) -> Iterator["ModelConfig"]:
        """Itself, or if no precision was given, one config for each of the device's default precisions."""
        precisions = (self.precision,) if self.precision else _DEFAULT_PRECISIONS[device]
        for precision in precisions:
            yield replace(self, precision=precision, names_precision=self.names_precision or len(precisions) > 1)


def _backends(choice: ModelChoice, slowdown: float | None) -> tuple[BackendSpec, ...]:
    baseline = registry.for_model(choice.model).baseline
    if slowdown is None:
        return backend_spec.with_baseline(choice.value("backends"), baseline)
    return backend_spec.for_calibration(choice.value("backends"), baseline, slowdown)


def _middle(axis: Sequence[Any]) -> Any:
    """The median. Of several it is never the least, which could be 1: exporters take that length for a constant."""
    return sorted(axis, key=lambda value: math.prod(value) if isinstance(value, tuple) else value)[len(axis) // 2]


def _require_few_pixels(model: ModelSpec) -> None:
    if model.size and (pixels := (model.batch or 1) * math.prod(model.size)) > values.MOST_PIXELS:
        raise BadInput(
            f"{model.name} would get {pixels:,} pixels in one call, and the limit is {values.MOST_PIXELS:,}; "
            "lower the batch or the size"
        )


def _words(axis: str, value: Any) -> str:
    return _AXES[axis](value) if axis in _AXES else f"{axis.removeprefix(_DIM)} {value}"


def _configs(choice: ModelChoice, backends: tuple[BackendSpec, ...], quick: bool) -> Iterator[ModelConfig]:
    axes = choice.axes()
    shape_axes = [name for name in axes if name in (BATCH, "size") or name.startswith(_DIM)]
    if choice.value("dynamic") and all(len(axes[name]) == 1 for name in shape_axes):
        raise BadInput(
            f"--dynamic needs several shapes for {choice.model.name}, such as --batch 1,6,12 or --dim length=16,256"
        )
    common = {name: choice.value(name) for name in schema.PER_MODEL}
    for combination in itertools.product(*axes.values()):
        chosen = common | dict(zip(axes, combination, strict=True))
        chosen["dims"] = {name.removeprefix(_DIM): chosen[name] for name in axes if name.startswith(_DIM)}
        for_loader = {option.attribute: chosen[name] for name, option in schema.LOADER.items()}
        model = spec.with_defaults(registry.complete_spec(replace(choice.model, quick=quick, **for_loader)))
        _require_few_pixels(model)
        own = {option.attribute: chosen[name] for name, option in schema.CONFIG.items()}
        own[NEW_TOKENS] = model.dims.get(NEW_TOKENS)
        own |= {"backends": backends, "threads": chosen["threads"] or machine.usable_threads()}
        varied = [_words(name, chosen[name]) for name in axes if len(axes[name]) > 1 and name != "precision"]
        yield ModelConfig(
            base_title=", ".join([model.name, *varied]),
            names_precision=len(axes["precision"]) > 1,
            model=model,
            threads_asked=chosen["threads"] is not None,
            precision_asked=chosen["precision"] is not None,
            has_build_shape=not model.dynamic or all(chosen[name] == _middle(axes[name]) for name in shape_axes),
            **own,
        )


def _require_effect(configs: Sequence[ModelConfig]) -> None:
    """Refuses an option that would change nothing."""
    for option in dict.fromkeys(option for config in configs for option in config.options):
        backends = (backend for config in configs if option in config.options for backend in config.backends)
        if not any(backend.is_meant_by(option) for backend in backends):
            raise BadInput(f"--option {option} is for {option.partition('.')[0]!r}, which is not among the backends")
    budgeted = [config.precision for config in configs if config.int8_budget is not None]
    if budgeted and "int8" not in budgeted and not any(config.onnx_files for config in configs):
        raise BadInput("--int8-budget would change nothing without --precision int8")


def _for_calibration(choice: ModelChoice) -> ModelChoice:
    for name, axis in choice.axes().items():
        if len(axis) > 1:
            raise BadInput(f"calibrate takes one value for {schema.OPTIONS[name.partition('/')[0]].flag}")
    return ModelChoice(choice.model, {"precision": ["fp32"], **choice.given})


def expand(choices: Sequence[ModelChoice], quick: bool, slowdown: float | None) -> tuple[ModelConfig, ...]:
    """The configs of all the models. `slowdown` is None except for `calibrate`."""
    backend_spec.require_distinct("model", [choice.model.name for choice in choices])
    if slowdown is not None:
        choices = [_for_calibration(choice) for choice in choices]
    pairs = [(choice, _backends(choice, slowdown)) for choice in choices]
    distinct = {(one.name, one.file, one.python) for _, backends in pairs for one in backends}
    backend_spec.require_distinct("backend", [name for name, *_ in distinct])
    cases = sum(len(backends) * math.prod(map(len, choice.axes().values())) for choice, backends in pairs)
    if cases > values.MOST_CASES:
        raise BadInput(
            f"this makes {cases:,} cases, and the limit is {values.MOST_CASES:,}; split it into several runs"
        )
    configs = tuple(config for choice, backends in pairs for config in _configs(choice, backends, quick))
    _require_effect(configs)
    return configs


def with_files_at(precisions: Mapping[str, str], configs: Sequence[ModelConfig]) -> tuple[ModelConfig, ...]:
    """Each ONNX file that is given as a backend runs at its own precision alone, which is added if need be.

    `precisions` has that of each file, by its backend's name.
    """
    groups: dict[str, list[ModelConfig]] = {}
    for config in configs:
        groups.setdefault(config.base_title, []).append(config)
    found: list[ModelConfig] = []
    for group in groups.values():
        baseline, *others = dict.fromkeys(one for config in group for one in config.backends)
        if not any(one.name in precisions for one in others):
            found += group
            continue
        asked = [
            str(config.precision) for config in group if any(one.name not in precisions for one in config.backends[1:])
        ]
        wanted = list(dict.fromkeys([*asked, *(precisions[one.name] for one in others if one.name in precisions)]))
        for precision in wanted:
            runs_at = {one: [precisions[one.name]] if one.name in precisions else asked for one in others}
            own = [one for one in others if precision in runs_at[one]]
            found.append(
                replace(
                    group[0],
                    names_precision=len(wanted) > 1,
                    precision=precision,
                    precision_asked=True,
                    backends=(baseline, *own),
                )
            )
    return tuple(found)
