"""Turn flags or keywords into a `RunOptions`, refusing every mistake that shows without running the user's code."""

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
    """Everything that a run was asked to do. The base class declares the options that apply to the whole run."""

    verb: str  # run, check, explain, tune, calibrate or bisect
    configs: tuple[ModelConfig, ...]
    gpu_index: int | None  # the N of --device cuda:N
    folder: Path  # the workers' working directory
    user_arguments: (
        Mapping[str, Any] | None
    )  # the arguments as they were given; None for the part that a cluster's node runs
    python_path: tuple[str, ...] = ()  # folders to put at the front of the workers' PYTHONPATH
    search_budget_s: float = 0.0  # for `tune`, the time that --budget gives the search

    @property
    def timed(self) -> bool:
        return self.verb not in UNTIMED

    @property
    def threads(self) -> int:
        """Return the largest number of threads that any config uses."""
        return max(config.threads for config in self.configs)

    @property
    def backends(self) -> list[BackendSpec]:
        """Return the backends of all the models, without duplicates."""
        return list({backend.name: backend for config in self.configs for backend in config.backends}.values())

    @property
    def options(self) -> list[tuple[str, Any]]:
        """Return the --option settings of all the models, as (BACKEND.NAME, value) pairs."""
        return [pair for config in self.configs for pair in config.options.items()]

    def on(self, device: str, precisions: Sequence[str] = ()) -> "RunOptions":
        """Return a copy for this device, in which configs without a precision get `precisions`, or the device's."""
        configs = tuple(on_device for config in self.configs for on_device in config.on(device, precisions))
        return replace(self, device=device, configs=configs)


def lock_file(name: Name | None) -> Path:
    """Check and return the path of --lock. None selects the default."""
    return Path(schema.OPTIONS["lock"].from_argument(name))


def cache_folder(name: Name | None) -> Path:
    """Check and return the path of --cache. None selects the default."""
    return Path(schema.OPTIONS["cache"].from_argument(name))


def _models(models: Any, suite: str | None) -> list[ModelChoice]:
    """Return the models that were named, followed by the suite's models, or the default model if there are none."""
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
    specs = [model if isinstance(model, ModelSpec) else spec.parse(values.text("the model", model)) for model in named]
    return [*(ModelChoice(model, {}) for model in specs), *from_file]


def _configs(verb: str, arguments: Mapping[str, Any]) -> tuple[ModelConfig, ...]:
    choices = _models(arguments.get("models", ()), schema.OPTIONS["suite"].from_argument(arguments.get("suite")))
    if verb == "tune" and (len(choices) > 1 or "models" not in arguments):
        raise BadInput("tune needs exactly one MODEL")
    if arguments.get("weights", SYNTHETIC) != SYNTHETIC and len(choices) > 1:
        raise BadInput(f"--weights fits one model, and {len(choices)} are named; a suite file can give each its own")
    flags = {
        name: option.from_argument(arguments[name]) for name, option in schema.PER_MODEL.items() if name in arguments
    }
    slowdown = schema.OPTIONS["slowdown"].from_argument(arguments.get("slowdown")) if verb == "calibrate" else None
    quick = schema.OPTIONS["quick"].from_argument(arguments.get("quick"))
    return model_config.expand([choice.overridden(flags) for choice in choices], verb, quick, slowdown)


def make(*, verb: str, configs: Sequence[ModelConfig] = (), **arguments: Any) -> RunOptions:
    """Check the arguments of a run, and return its options with the defaults filled in.

    `arguments` holds `models` and the options, by name. A resumed run passes its stored `configs` in place of models.
    """
    set_by_user = schema.supplied(verb, arguments)
    configs = tuple(configs) or _configs(verb, set_by_user)
    checked = {
        option.attribute: option.from_argument(set_by_user.get(name)) for name, option in schema.RUN_WIDE.items()
    }
    _, gpu_index = values.device(set_by_user.get("device"))
    if "on" in set_by_user and "cluster" not in set_by_user:
        raise BadInput(f"--on {set_by_user['on']} needs --cluster ADDRESS")
    if gpu_index is not None and "cluster" in set_by_user:
        raise BadInput(f"--device cuda:{gpu_index} cannot go with --cluster, where Ray chooses the GPU; use cuda")
    if "quick" in set_by_user and "resolve" in set_by_user:
        raise BadInput("--resolve cannot go with --quick, which times a small, fixed number of rounds")
    if "quick" in set_by_user and "max_latency" in set_by_user:
        raise BadInput("--max-latency cannot go with --quick, which times only a few calls on small inputs")
    if "on" not in set_by_user:
        checked["on_each"] = False
    timing_s = schema.RESOLVE_TIME_BUDGET_S if "resolve" in set_by_user else schema.DEFAULT_TIME_BUDGET_S
    if verb == "tune":
        checked["search_budget_s"] = checked["time_budget_s"] or schema.SEARCH_BUDGET_S
        checked["time_budget_s"] = min(checked["search_budget_s"], timing_s)
    elif "budget" not in set_by_user:
        checked["time_budget_s"] = schema.BISECT_TIME_BUDGET_S if verb == "bisect" else timing_s
    return RunOptions(
        verb=verb, configs=configs, gpu_index=gpu_index, folder=Path.cwd(), user_arguments=set_by_user, **checked
    )
