"""Narrows the arguments of a run to one of its models, or to some of its backends, so that they are still accepted."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.core.arguments import Arguments
from harness.core.errors import BadInput
from harness.core.rows import Row, variant_of
from harness.models import spec
from harness.results.runs import Run
from harness.runner.options import schema, suite_file
from harness.runner.options.model_config import NEEDED_PRECISIONS
from suites import catalog

_MIX_FLAGS = ("--int8-method", "--calibration", "--keep-float")
_MERGED_FLAGS = ("--option", "--dim")  # These add to a suite file's settings, and the other flags replace them.


def _names_model(word: str, row: Row) -> bool:
    """Return whether this MODEL argument names the row's model."""
    file, colon, function = word.partition(":")
    return row.model in (word, Path(word).name, Path(file).stem + colon + function, file + colon + Path(function).name)


def _for_one_model(command: Arguments, row: Row) -> Arguments:
    """Return the arguments with only the row's model, and with flags in place of a suite file's settings for it.

    If the suite file cannot be read, as for a published page, --suite is kept.
    """
    flags = command.without("--suite").flags
    if models := [word for word in command.models if _names_model(word, row)]:
        return Arguments(models, flags)
    for suite in command.values("--suite"):
        if suite not in catalog.SUITE_FILES and row.model in catalog.SUITES.get(suite, ()):
            return Arguments([row.model], flags)
        with suppress(BadInput):
            if entry := suite_file.arguments_for(str(catalog.SUITE_FILES.get(suite, suite)), row.model):
                replaced = (flag for flag, _ in flags if flag not in _MERGED_FLAGS)
                return Arguments(entry.models, [*entry.without(*replaced).flags, *flags])
    return command


def for_model(run: Run, command: Arguments, row: Row) -> Arguments:
    """Narrow the arguments to the row's model, threads, precision and input sizes."""
    command = _for_one_model(command, row)
    axes = {"--threads": row.threads, "--precision": row.group_precision}
    if not row.dynamic:
        axes |= {"--batch": row.batch or "", "--size": row.size or ""}
    for flag, value in axes.items():
        if any(str(value) in value_list.split(",") for value_list in command.values(flag)):
            command = command.setting(flag, str(value))
    if not row.dynamic and row.dims:
        has_batch = any(word.startswith("batch=") for word in command.values("--dim"))
        command = command.setting("--dim", *row.dims.split(","))
        if row.batch and has_batch:
            command = command.setting("--batch", str(row.batch))
    if command.models and (model := run.manifest.plan.model(row.title)):
        # An option that only the run's other models use would be refused.
        command = command.without(*(schema.OPTIONS[name].flag for name in spec.OPTIONS if name not in model.options))
    if run.manifest.tuning:  # The search chose the precision and the mix, and its --budget was not for timing.
        command = command.without("--budget", *_MIX_FLAGS).setting("--precision", row.precision)
        for flag, text in row.mix.flags().items():
            command = command.setting(flag, text)
    precision = row.precision if run.manifest.tuning else row.group_precision
    useless = (name for name, needed in NEEDED_PRECISIONS.items() if precision not in needed)
    return command.without(*(schema.OPTIONS[name].flag for name in useless))


def _backend_arguments(command: Arguments, row: Row) -> list[str]:
    """Return the values of --backend that select the row's backend.

    A row does not say which `NAME@PYTHON` argument it came from, so all such arguments for its compiler are returned.
    """
    variant, at, _ = row.backend.partition("@")
    backend_words = command.values("--backend")
    if at:
        return [word for word in backend_words if word.startswith(f"{variant}@")]
    files = [word for word in backend_words if word.lower().endswith((".py", ".onnx"))]
    named = [word for word in files if variant in (Path(word).name, Path(word).name[: -len(".py")])]
    return named or [row.version if row.version and row.version.endswith(".py") else variant]


def for_backends(command: Arguments, rows: Sequence[Row]) -> Arguments:
    """Narrow the arguments to the backends of these rows, and to the options of those backends."""
    variants = [variant_of(row.backend) for row in rows]
    prefixes = tuple(f"{name}." for variant in variants for name in (variant, variant.partition(":")[0]))
    command = command.setting("--option", *(word for word in command.values("--option") if word.startswith(prefixes)))
    backends = dict.fromkeys(word for row in rows for word in _backend_arguments(command, row))
    return command.setting("--backend", *backends)


def for_case(run: Run, command: Arguments, row: Row) -> Arguments:
    """Narrow the arguments so that they run only this row's case."""
    return for_backends(for_model(run, command, row), [row])
