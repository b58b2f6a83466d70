"""The commands `run`, `check` and `save` as Python functions; and `plot`, which draws their rows."""

from __future__ import annotations

import inspect
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import launch
from harness.core.errors import BadInput, CheckFailed
from harness.core.paths import path_from
from harness.core.rows import Row
from harness.core.workload import Workload
from harness.models import live, live_data
from harness.report import answers, cells, plotting
from harness.results import decision, runs
from harness.results.run_index import RunIndex
from harness.runner import saving
from harness.runner.options import run_options, schema, values
from harness.runner.options.option import Option
from harness.runner.options.values import Name
from harness.runner.progress import Progress

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from matplotlib.figure import Figure


def _arguments(
    kind: str, models: Any, inputs: Any, keywords: dict[str, Any], folder: Path
) -> tuple[dict[str, Any], bool]:
    """The command's arguments, with what is in memory written to `folder`; and whether flags could give them."""
    data, by_name = keywords.get("data"), isinstance(models, str | os.PathLike | Sequence)
    in_memory = data is not None and not isinstance(data, str | os.PathLike)
    arguments = schema.given(kind, keywords | {"data": None} if in_memory else keywords)
    example = None if isinstance(inputs, int) else inputs
    if isinstance(inputs, int):
        arguments["inputs"] = inputs  # a number of inputs, as for --inputs
    if by_name and example is not None:
        raise BadInput("example inputs go with a module; a model that is given by name has its own")
    if data is not None and in_memory:
        if isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise BadInput("data must be a path, or an iterable of examples or batches, such as a list or a DataLoader")
        is_workload, labelled = isinstance(models, Workload), arguments.get("labels") is True
        known = (models.inputs or models.kwargs) if is_workload else example
        path, first = live_data.write(data, models.module if is_workload else models, known, labelled, folder)
        arguments |= {"data": path, "labels": path} if labelled else {"data": path}
        if not by_name and not is_workload and example is None:
            example = first
    arguments["models"] = models if by_name else live.send(models, example, folder)
    return arguments, by_name and not in_memory


def _execute(kind: str, models: Any, inputs: Any, keywords: dict[str, Any]) -> tuple[runs.Run, pd.DataFrame]:
    with tempfile.TemporaryDirectory(prefix="torchderby-") as folder:
        arguments, has_command = _arguments(kind, models, inputs, keywords, Path(folder))
        prepared = launch.prepare(kind, arguments)
        stored = prepared.start(
            Progress(), schema.as_arguments(schema.given(kind, arguments)).words(kind) if has_command else None
        )
    launch.report(stored, prepared.reports)
    for warning in stored.manifest.warnings:
        warnings.warn(warning, stacklevel=3)
    import pandas as pd

    frame = pd.DataFrame([asdict(row) for row in stored.rows], columns=[field.name for field in fields(Row)])
    frame.attrs |= {"run": stored.id, "folder": str(stored.folder.absolute()), "warnings": stored.manifest.warnings}
    frame.attrs["decisions"] = [one.as_json() for one in decision.of_parts(stored)]
    return stored, frame


def run(
    models: Name | Sequence[Name] | torch.nn.Module | Workload = (), inputs: Any = None, **keywords: Any
) -> pd.DataFrame:
    """Do what `torchderby run` does, and return the rows. Their `attrs` hold `run`, `folder`, `warnings`, `decisions`.

    The arguments are the command's flags, and what it refuses raises `BadInput`. `models` may also be a `Workload`, or
    a module with its example `inputs`: a tensor, a tuple, or a dict of keywords. Neither is changed. `data` may be an
    iterable of examples or batches, whose first then serves as the example; `labels=True` takes the labels from it. The
    run's warnings are also issued as Python's.
    """
    return _execute("run", models, inputs, keywords)[1]


def check(
    models: Name | Sequence[Name] | torch.nn.Module | Workload = (), inputs: Any = None, **keywords: Any
) -> pd.DataFrame:
    """Do what `torchderby check` does, with the arguments of `run`, and return the rows.

    Where the command would exit 1, this raises `CheckFailed`, an AssertionError that gives each reason.
    """
    stored, frame = _execute("check", models, inputs, keywords)
    if found := answers.findings(stored):
        lines = [f"{row.title} on {row.label} is {cells.outcome(row)}: {row.reason}" for row in found]
        raise CheckFailed("\n".join(lines), frame)
    return frame


def save(
    run: pd.DataFrame | Name,
    model: str,
    backend: str,
    folder: Name,
    *,
    force: bool = False,
    results: Name | None = None,
    cache: Name | None = None,
) -> Path:
    """Do what `torchderby save` does, and return the folder. `run` may be the rows that `run` or `check` returned."""
    name = os.fspath(run) if isinstance(run, str | os.PathLike) else run.attrs.get("folder")
    if name is None:
        raise BadInput("these rows name no stored run; give its id, its folder or 'latest'")
    found = RunIndex(_results_folder(results), warnings.warn).find(name, kinds=("run", "check"))
    target = values.writable_folder("the folder", folder)
    return saving.save(found, model, backend, target, run_options.cache_folder(cache), force).folder


def _results_folder(results: Name | None) -> Path:
    return path_from(os.fspath(results or schema.OPTIONS["results"].default))


def plot(rows: pd.DataFrame | Name = "latest", kind: str = "speedups", *, results: Name | None = None) -> Figure:
    """Draw rows as a matplotlib figure. `kind` is "speedups", "calls", "sweep" or "history".

    `rows` is what `run` returned, a part of that, or a table read from cases.parquet; or it names a stored run by its
    id, its folder or "latest". `results` is the folder of stored runs. Rows that lack what the figure shows raise
    `BadInput`.
    """
    folder = _results_folder(results)
    stored = None
    if isinstance(rows, str | os.PathLike):
        stored = RunIndex(folder, warnings.warn).find(os.fspath(rows))
        chosen = stored.rows
    else:
        chosen = runs.rows_of_frame(rows)
        if "folder" in rows.attrs and kind in ("calls", "history"):  # the others need only the rows
            stored = runs.read(Path(rows.attrs["folder"]))
    draw = plotting.drawer(kind, chosen, stored, stored.folder.parent if stored and not results else folder)
    from matplotlib import pyplot

    figure = pyplot.figure()
    try:
        draw(figure)
    except BadInput:
        pyplot.close(figure)
        raise
    return figure


def _parameter(option: Option) -> inspect.Parameter:
    annotation = option.accepts
    if option.axis or option.repeats:
        annotation |= Sequence[option.accepts]  # type: ignore[name-defined]
    default = None if option.variable or callable(option.default) else option.default
    if default is None:
        annotation |= None
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _document_keywords(function: Any) -> None:
    """Lists the options in the function's signature and docstring, for `help` and for completion in notebooks."""
    signature, options = inspect.signature(function), schema.taken_by(function.__name__).values()
    named = {name: one for name, one in signature.parameters.items() if one.kind is not one.VAR_KEYWORD}
    keywords = [_parameter(option) for option in options if option.name not in named]
    function.__signature__ = signature.replace(parameters=[*named.values(), *keywords])
    lines = [f"    {option.name}: {option.description}" for option in options]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])


_document_keywords(run)
_document_keywords(check)
