"""Turns flags or keywords into a `RunOptions`. All that can be refused without running code is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, unknown
from harness.core.model_spec import SYNTHETIC, ModelSpec
from harness.core.rows import UNTIMED
from harness.models import spec
from harness.runner.options import model_config, schema, suite_file, values
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.options.model_config import ModelChoice, ModelConfig
from harness.runner.options.values import Name
from suites import catalog

DEFAULT_TIMEOUT_S = float(schema.OPTIONS["timeout"].default)


@dataclass(frozen=True, kw_only=True)
class RunOptions(schema.RunFields):
    """All that a run was asked to do. Its base class has the options that hold for the whole run."""

    verb: str  # run, check, explain, calibrate or bisect
    configs: tuple[ModelConfig, ...]
    gpu_index: int | None  # the N of --device cuda:N
    folder: Path  # the workers' working directory
    asked: Mapping[str, Any] | None  # the arguments as they were given; None for the part that a cluster's node runs
    python_path: tuple[str, ...] = ()  # comes before the workers' own PYTHONPATH

    @property
    def timed(self) -> bool:
        return self.verb not in UNTIMED

    @property
    def threads(self) -> int:
        return max(config.threads for config in self.configs)

    @property
    def backends(self) -> list[BackendSpec]:
        return list({one.name: one for config in self.configs for one in config.backends}.values())

    @property
    def options(self) -> list[tuple[str, Any]]:
        """Every BACKEND.NAME of every model, with its value."""
        return [pair for config in self.configs for pair in config.options.items()]

    def on(self, device: str) -> "RunOptions":
        """With the device, and the precisions that follow from it, filled in."""
        return replace(self, device=device, configs=tuple(one for each in self.configs for one in each.on(device)))


def lock_file(name: Name | None) -> Path:
    return Path(schema.OPTIONS["lock"].from_argument(name))


def cache_folder(name: Name | None) -> Path:
    return Path(schema.OPTIONS["cache"].from_argument(name))


def _models(models: Any, suite: str | None) -> list[ModelChoice]:
    """The MODEL arguments, and then the suite's models. With neither, the default model."""
    named = list(models) if isinstance(models, Sequence) and not isinstance(models, str) else [models]
    from_file = []
    if suite is not None:
        if suite.lower().endswith(".toml") or suite in catalog.SUITE_FILES:
            from_file = suite_file.read(str(catalog.SUITE_FILES.get(suite, suite)))
        elif suite in catalog.SUITES:
            named += [name for name in catalog.SUITES[suite] if name not in named]
        else:
            raise unknown("suite", suite, catalog.SUITES)
    if not named and not from_file:
        named = [catalog.DEFAULT_MODEL]
    specs = [one if isinstance(one, ModelSpec) else spec.parse(values.text("the model", one)) for one in named]
    return [*(ModelChoice(one, {}) for one in specs), *from_file]


def _configs(verb: str, given: Mapping[str, Any]) -> tuple[ModelConfig, ...]:
    choices = _models(given.get("models", ()), schema.OPTIONS["suite"].from_argument(given.get("suite")))
    if given.get("weights", SYNTHETIC) != SYNTHETIC and len(choices) > 1:
        raise BadInput(f"--weights fits one model, and {len(choices)} are named; a suite file can give each its own")
    flags = {name: option.from_argument(given[name]) for name, option in schema.PER_MODEL.items() if name in given}
    slowdown = schema.OPTIONS["slowdown"].from_argument(given.get("slowdown")) if verb == "calibrate" else None
    quick = schema.OPTIONS["quick"].from_argument(given.get("quick"))
    return model_config.expand([choice.overridden(flags) for choice in choices], quick, slowdown)


def make(*, verb: str, configs: Sequence[ModelConfig] = (), **arguments: Any) -> RunOptions:
    """`arguments` are `models` and options by name. A resumed run gives its stored `configs` in place of models."""
    given = schema.given(verb, arguments)
    configs = tuple(configs) or _configs(verb, given)
    checked = {option.attribute: option.from_argument(given.get(name)) for name, option in schema.RUN_WIDE.items()}
    _, gpu_index = values.device(given.get("device"))
    if "on" in given and "cluster" not in given:
        raise BadInput(f"--on {given['on']} needs --cluster ADDRESS")
    if gpu_index is not None and "cluster" in given:
        raise BadInput(f"--device cuda:{gpu_index} cannot go with --cluster, where Ray chooses the GPU; use cuda")
    if "quick" in given and "resolve" in given:
        raise BadInput("--resolve cannot go with --quick, which times a fixed few rounds")
    if "quick" in given and "max_latency" in given:
        raise BadInput("--max-latency cannot go with --quick, whose times are of small inputs and few calls")
    if "on" not in given:
        checked["on_each"] = False
    if "budget" not in given and verb == "bisect":
        checked["time_budget_s"] = schema.BISECT_TIME_BUDGET_S
    elif "budget" not in given:
        checked["time_budget_s"] = schema.RESOLVE_TIME_BUDGET_S if "resolve" in given else schema.DEFAULT_TIME_BUDGET_S
    return RunOptions(verb=verb, configs=configs, gpu_index=gpu_index, folder=Path.cwd(), asked=given, **checked)
