"""`harness.run`, the `run` command as a Python function; and `harness.plot`, which draws its rows."""

from __future__ import annotations

import inspect
import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import launch
from harness.core.errors import BadInput
from harness.core.paths import path_from
from harness.core.rows import Row
from harness.models import live
from harness.report import plotting
from harness.results import runs
from harness.results.run_index import RunIndex
from harness.runner.options import schema
from harness.runner.options.option import Option
from harness.runner.options.values import Name
from harness.runner.progress import Progress

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from matplotlib.figure import Figure

    from harness.core.workload import Workload


def run(
    models: Name | Sequence[Name] | torch.nn.Module | Workload = (), inputs: Any = None, **keywords: Any
) -> pd.DataFrame:
    """Do what `torchderby run` does, and return the rows. Its `attrs` hold `run` (the id), `folder` and `warnings`.

    The arguments are the command's flags, and what it refuses raises `BadInput`. `models` may also be a `Workload`, or
    a module with its example `inputs`: a tensor, a tuple, or a dict of keywords. Neither is changed. The run's
    warnings are also issued as Python's.
    """
    arguments = schema.given("run", keywords)
    example = None
    if isinstance(inputs, int | None):
        arguments["inputs"] = inputs  # a number of inputs, as for --inputs
    else:
        example = inputs
    with tempfile.TemporaryDirectory(prefix="torchderby-") as folder:
        if isinstance(models, str | os.PathLike | Sequence):
            if example is not None:
                raise BadInput("example inputs go with a module; a model that is given by name has its own")
            arguments["models"] = models
            command = schema.command_line("run", arguments)
        else:
            arguments["models"] = live.send(models, example, Path(folder))
            command = None
        prepared = launch.prepare("run", arguments)
        stored = prepared.start(Progress(), command)
    launch.report(stored, prepared.reports)
    for warning in stored.manifest.warnings:
        warnings.warn(warning, stacklevel=2)
    import pandas as pd

    frame = pd.DataFrame([asdict(row) for row in stored.rows], columns=[field.name for field in fields(Row)])
    frame.attrs |= {"run": stored.id, "folder": str(stored.folder.absolute()), "warnings": stored.manifest.warnings}
    return frame


def plot(rows: pd.DataFrame | Name = "latest", kind: str = "speedups", *, results: Name | None = None) -> Figure:
    """Draw rows as a matplotlib figure. `kind` is "speedups", "calls", "sweep" or "history".

    `rows` is what `run` returned, a part of that, or a table read from cases.parquet; or it names a stored run by its
    id, its folder or "latest". `results` is the folder of stored runs. Rows that lack what the figure shows raise
    `BadInput`.
    """
    folder = path_from(os.fspath(results or schema.OPTIONS["results"].default))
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
    signature, options = inspect.signature(function), schema.taken_by("run").values()
    named = {name: one for name, one in signature.parameters.items() if one.kind is not one.VAR_KEYWORD}
    keywords = [_parameter(option) for option in options if option.name not in named]
    function.__signature__ = signature.replace(parameters=[*named.values(), *keywords])
    lines = [f"    {option.name}: {option.description}" for option in options]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])


_document_keywords(run)
