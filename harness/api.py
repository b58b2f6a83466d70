"""The Python interface: `run`, `check`, `tune` and `save` do what the commands do, and `plot` draws the results."""

from __future__ import annotations

import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import launch
from harness.core.errors import BadInput, CheckFailed
from harness.core.paths import path_from
from harness.core.rows import RACES, Row
from harness.core.workload import Workload
from harness.models import live, live_data
from harness.report import answers, cells, plotting, tuning
from harness.results import decision, runs
from harness.results.run_index import RunIndex
from harness.runner import saving
from harness.runner.options import run_options, schema, values
from harness.runner.options.option import Option
from harness.runner.options.values import Name
from harness.runner.progress import Progress

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def _arguments(
    verb: str, models: Any, inputs: Any, keywords: dict[str, Any], folder: Path
) -> tuple[dict[str, Any], bool]:
    """Return the run's arguments by name, and whether a command line could give the same arguments.

    Workers read the model and the data from files, so a module or an iterable of data is first written to `folder`.
    """
    data = keywords.get("data")
    by_name = isinstance(models, str | os.PathLike | Sequence)
    data_in_memory = data is not None and not isinstance(data, str | os.PathLike)
    arguments = schema.supplied(verb, keywords | {"data": None} if data_in_memory else keywords)
    example = None if isinstance(inputs, int) else inputs
    if isinstance(inputs, int):
        arguments["inputs"] = inputs  # a number of inputs, as for --inputs
    if by_name and example is not None:
        raise BadInput("a model that is given by name has its own example inputs, so pass inputs only with a module")
    if data is not None and data_in_memory:
        if isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise BadInput("data must be a path, or an iterable of examples or batches, such as a list or a DataLoader")
        is_workload = isinstance(models, Workload)
        labelled = arguments.get("labels") is True
        example_inputs = (models.inputs or models.kwargs) if is_workload else example
        module = models.module if is_workload else models
        path, first_example = live_data.write(data, module, example_inputs, labelled, folder)
        arguments |= {"data": path, "labels": path} if labelled else {"data": path}
        if not by_name and not is_workload and example is None:
            example = first_example
    arguments["models"] = models if by_name else live.send(models, example, folder)
    return arguments, by_name and not data_in_memory


def _execute(verb: str, models: Any, inputs: Any, keywords: dict[str, Any]) -> tuple[runs.Run, pd.DataFrame]:
    """Make a run, write its report and issue its warnings. Return the stored run, and its rows as a DataFrame."""
    with tempfile.TemporaryDirectory(prefix="torchderby-") as folder:
        arguments, has_command = _arguments(verb, models, inputs, keywords, Path(folder))
        prepared = launch.prepare(verb, arguments)
        command = schema.as_arguments(schema.supplied(verb, arguments)).words(verb) if has_command else None
        stored = prepared.start(Progress(), command)
    launch.report(stored, prepared.reports)
    for warning in stored.manifest.warnings:
        warnings.warn(warning, stacklevel=3)
    import pandas as pd

    frame = pd.DataFrame([asdict(row) for row in stored.rows], columns=[field.name for field in fields(Row)])
    frame.attrs |= {"run": stored.id, "folder": str(stored.folder.absolute()), "warnings": stored.manifest.warnings}
    frame.attrs["decisions"] = [part_decision.as_json() for part_decision in decision.of_parts(stored)]
    if stored.manifest.tuning:
        frame.attrs["tuning"] = tuning.as_json(stored)
    return stored, frame


def run(
    models: Name | Sequence[Name] | Callable[..., Any] | Workload = (), inputs: Any = None, **keywords: Any
) -> pd.DataFrame:
    """Verify and time models on each backend, as `torchderby run` does, and return the results as a DataFrame.

        rows = harness.run(module, torch.randn(1, 3, 224, 224), backends=["onnxruntime", "tvm"])

    `models` is a model's name or file as on the command line, a list of names and files, a `torch.nn.Module`, a
    callable that uses modules, or a `Workload`. With a module or a callable, `inputs` is its example input: a tensor, a
    tuple, or a dict of keyword arguments. Neither is changed. An integer as `inputs` is the flag `--inputs`.

    The keywords are the command's options. Besides a path, `data` may be an iterable of examples or batches, such as a
    DataLoader. If a module has no `inputs`, the first item of the iterable serves as its example input. With
    `labels=True`, the labels are taken from the items too.

    The DataFrame has a row for each model on each backend. Its `attrs` hold `run` (the run's id), `folder` (where the
    run is stored), `warnings`, and `decisions` (the choices made for `max_latency`). The warnings are also issued
    through Python's `warnings` module.

    An argument, model or file that cannot be used raises `BadInput`. A backend that fails raises nothing: its row has
    the `status` and the `reason`.
    """
    return _execute("run", models, inputs, keywords)[1]


def check(
    models: Name | Sequence[Name] | Callable[..., Any] | Workload = (), inputs: Any = None, **keywords: Any
) -> pd.DataFrame:
    """Verify models on each backend without timing them, as `torchderby check` does, and return the results.

    The arguments and the returned DataFrame are the same as for `harness.run`.

    If a backend fails, is wrong or cannot be verified, or if a backend that you named is unavailable, this function
    raises `CheckFailed`. The exception is an AssertionError whose message gives each reason, and whose `rows`
    attribute holds the DataFrame.
    """
    stored, frame = _execute("check", models, inputs, keywords)
    if faulty_rows := answers.findings(stored):
        lines = [f"{row.title} on {row.label} is {cells.outcome(row)}: {row.reason}" for row in faulty_rows]
        raise CheckFailed("\n".join(lines), frame)
    return frame


def tune(
    models: Name | Sequence[Name] | Callable[..., Any] | Workload = (), inputs: Any = None, **keywords: Any
) -> pd.DataFrame:
    """Search for the fastest build of a model that is right, as `torchderby tune` does, and return the final run.

        rows = harness.tune(module, data=loader, task="classification")

    The arguments and the returned DataFrame are the same as for `harness.run`, and `data` or `images` is needed. The
    chosen row's `int8_method`, `calibration` and `keep_float` are the keywords that build it again without a search.
    `attrs["tuning"]` holds every attempt of the search, and `beats_fp32`.
    """
    return _execute("tune", models, inputs, keywords)[1]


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
    """Copy a verified build into `folder`, as `torchderby save` does, and return the folder's path.

    The folder must be new or empty. It also gets a script, run.py, that runs the build without torchderby.

    `run` is the DataFrame that `harness.run` or `harness.check` returned, or a stored run's id, its folder or "latest".
    `model` and `backend` select the build. A module's name is the name of its class.

    `force` saves a build even if it comes from a quick run, has synthetic weights, or is wrong at another of its
    shapes. `results` is the folder of stored runs. Give `cache` if the run did not use the default cache folder.
    """
    name = os.fspath(run) if isinstance(run, str | os.PathLike) else run.attrs.get("folder")
    if name is None:
        raise BadInput("this DataFrame does not say which run it comes from; give the run's id, its folder or 'latest'")
    stored = RunIndex(_results_folder(results), warnings.warn).find(name, verbs=(*RACES, "check"))
    target = values.writable_folder("the folder", folder)
    return saving.save(stored, model, backend, target, run_options.cache_folder(cache), force).folder


def _results_folder(results: Name | None) -> Path:
    return path_from(os.fspath(results or schema.OPTIONS["results"].default))


def plot(rows: pd.DataFrame | Name = "latest", kind: str = "speedups", *, results: Name | None = None) -> Figure:
    """Draw results, and return the matplotlib figure.

    `rows` is the DataFrame that `harness.run` returned, a selection of its rows, or a DataFrame read from
    cases.parquet. It may also be a stored run's id, its folder or "latest". `results` is the folder of stored runs.

    `kind` selects the figure:

        "speedups": each correct backend's speed-up, with its 95% confidence interval
        "calls": the distribution of the timed calls, which are not in cases.parquet
        "sweep": latency against throughput, for a run with several values of an axis such as the batch size
        "history": each model's time on each backend, over all stored runs

    If the rows lack the data for the figure, this function raises `BadInput`.
    """
    folder = _results_folder(results)
    stored = None
    if isinstance(rows, str | os.PathLike):
        stored = RunIndex(folder, warnings.warn).find(os.fspath(rows))
        plotted_rows = stored.rows
    else:
        plotted_rows = runs.rows_of_frame(rows)
        if "folder" in rows.attrs and kind in ("calls", "history"):  # the other figures need only the rows
            stored = runs.read(Path(rows.attrs["folder"]))
    draw = plotting.drawer(kind, plotted_rows, stored, stored.folder.parent if stored and not results else folder)
    from matplotlib import pyplot

    figure = pyplot.figure()
    try:
        draw(figure)
    except BadInput:
        pyplot.close(figure)
        raise
    return figure


def _parameter(option: Option) -> inspect.Parameter:
    """Return the keyword-only parameter that represents an option in a function's signature."""
    annotation = option.accepts
    if option.axis or option.repeats:
        annotation |= Sequence[option.accepts]  # type: ignore[name-defined]
    default = None if option.variable or callable(option.default) else option.default
    if default is None:
        annotation |= None
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _document_keywords(function: Any) -> None:
    """Add the command's options to the function's signature and docstring, for `help` and for code completion."""
    signature = inspect.signature(function)
    options = schema.taken_by(function.__name__).values()
    declared = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    keywords = [_parameter(option) for option in options if option.name not in declared]
    function.__signature__ = signature.replace(parameters=[*declared.values(), *keywords])
    lines = [f"    {option.name}: {option.description}" for option in options]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])


_document_keywords(run)
_document_keywords(check)
_document_keywords(tune)
