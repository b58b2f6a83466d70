"""Prepares a run for publication in reports/, and makes the files that its page offers for download.

Unless the user asks to keep them, a published run omits the output and the errors of the user's code, the user's images
and the user's file names. No pattern can catch every secret, so such text is omitted entirely.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path, PurePath
from typing import Any

from harness.backends import registry
from harness.causes import decoding, known
from harness.core import digest, fixed_values
from harness.core.arguments import Arguments
from harness.core.manifest import Plan, PlannedBackend, PlannedModel
from harness.core.model_spec import SYNTHETIC
from harness.core.notes import Note
from harness.core.rows import Row, Sample, options_in_case, variant_of
from harness.programs.registry import TASKS
from harness.results import runs
from harness.results.privacy import Scrubber
from harness.results.runs import Run
from harness.runner.options import backend_spec, schema

# For each flag that takes a single path, the placeholder that is shown in place of the path.
_PATH_PLACEHOLDERS = {
    option.flag: option.metavar for option in schema.OPTIONS.values() if option.has_paths and not option.repeats
}
_WITHHELD = "The reason is left out of this page."
_HIDDEN_VALUE = re.compile(r"hidden-[0-9a-f]{6}")
_TEMPLATE_FIELD = re.compile(r"\{[^{}]*\}")  # a field in the catalogue's text for a cause, which is filled from a log


def _has_files(model: PlannedModel) -> bool:
    """Return whether the model's images, weights or source come from the user's files."""
    return model.pictures != "synthetic" or model.weights == "own" or bool(model.file)


def ran_own_code(run: Run, row: Row) -> bool:
    """Return whether the row ran the user's code, which is so unless both its model and its backend are built in.

    An option with text counts as the user's code, since the backend may quote that text in its log or its errors.
    """
    plan = run.manifest.plan
    model = plan.model(row.title)
    has_text = any(isinstance(value, str) for value in row.options.values())
    if model is None or not model.summary or has_text:  # Only built-in models have a summary.
        return True
    is_script = any(backend.is_script for backend in plan.backends if backend.name == row.backend)
    return is_script or not registry.is_built_in(variant_of(row.backend))


def saw_own_images(run: Run, row: Row) -> bool:
    """Return whether the row's model may have been given the user's data instead of synthetic images."""
    model = run.manifest.plan.model(row.title)
    return model is None or model.pictures != "synthetic"


def _public_option(value: Any) -> Any:
    """Return a backend option's number or boolean. Text may be a path or a secret, so a short hash stands for it."""
    return f"hidden-{digest.of(value)[:6]}" if isinstance(value, str) and not _HIDDEN_VALUE.fullmatch(value) else value


def case_names(rows: Iterable[Row]) -> dict[str, str]:
    """Return the public `case` of each row whose stored `case` holds the text of an option, by the stored `case`."""
    names = {}
    for row in rows:
        stored, public = (options_in_case(options) for options in (row.options, _public_options(row)))
        if stored != public:
            names[row.case] = row.case.replace(stored, public)
    return names


def _public_options(row: Row) -> dict[str, Any]:
    return {name: _public_option(value) for name, value in row.options.items()}


def _public_row(run: Run, row: Row, names: Mapping[str, str]) -> Row:
    """Return the row without the errors that the user's code raised, their examples' names and their strings.

    `names` is the result of `case_names`.
    """
    baseline = row.baseline and names.get(row.baseline, row.baseline)
    row = replace(row, case=names.get(row.case, row.case), baseline=baseline, options=_public_options(row))
    reason = row.reason and (row.public_reason or _WITHHELD)
    if row.scope:
        row = replace(row, scope=replace(row.scope, fixed=fixed_values.public(row.scope.fixed)))
    if row.parts:
        row = replace(row, parts=[replace(part, reason=part.public_reason) for part in row.parts])
    if ran_own_code(run, row):
        cause = known.causes().get(row.cause or "")
        why, fix = (_TEMPLATE_FIELD.sub("…", text) for text in (cause.cause, cause.fix)) if cause else (None, None)
        return replace(
            row, reason=reason, note=row.public_note, why=why, fix=fix, source_line=None, dropped_recipes=None
        )
    if saw_own_images(run, row):
        # Only the reason for a verdict names the user's examples. An error from built-in code is shown in full.
        has_verdict = row.status in ("wrong", "unverified")
        return replace(row, reason=reason if has_verdict else row.reason, note=row.public_note, dropped_recipes=None)
    # A backend that is unavailable may quote this machine's settings, such as its package index.
    return replace(row, reason=row.public_reason or row.reason) if row.status == "unavailable" else row


def _public_word(word: str) -> str:
    """Remove the user's paths from one argument of a command.

    Models and backends are named after their files, so those files keep their names and lose only their folders. Other
    files are replaced by a placeholder.
    """
    if word.lower().endswith(".toml"):
        return "SUITE.toml"
    if re.search(r"\.(py(:\w+)?|pt2|onnx|pt|pth|ts|torchscript)$", word, re.IGNORECASE):
        return PurePath(word).name
    if "@" in word:
        return f"{word.partition('@')[0]}@PYTHON"
    library, colon, target = word.partition(":")
    return f"{library}:{PurePath(target).name}" if colon and target.startswith((".", "/", "~")) else word


def _public_arguments(arguments: Arguments) -> Arguments:
    """Return the arguments with a placeholder in place of each of the user's paths."""

    def public_value(flag: str, value: str) -> str:
        if flag == "--option":
            ((name, setting),) = backend_spec.option_pairs(value)
            return f"{name}=VALUE" if isinstance(setting, str) else value
        if flag in _PATH_PLACEHOLDERS and value not in (SYNTHETIC, *TASKS):
            return _PATH_PLACEHOLDERS[flag]
        return _public_word(value)

    flags = [(flag, value and public_value(flag, value)) for flag, value in arguments.flags]
    return Arguments(list(map(_public_word, arguments.models)), flags)


def _public_model(model: PlannedModel) -> PlannedModel:
    """Return the model without the folders of its file, or the remarks on any of the user's files."""
    if model.remarks and _has_files(model):
        model = replace(
            model, remarks=["Remarks on your files are left out of this page; 'torchderby report' prints them."]
        )
    return replace(model, file=model.file and PurePath(model.file).name)


def _public_backend(backend: PlannedBackend) -> PlannedBackend:
    return (
        backend
        if registry.is_built_in(variant_of(backend.name)) and not backend.is_script
        else replace(backend, note=None)
    )


def _public_plan(plan: Plan) -> Plan:
    return replace(
        plan, models=list(map(_public_model, plan.models)), backends=list(map(_public_backend, plan.backends))
    )


def _public_warnings(warnings: list[Note]) -> list[Note]:
    return [replace(warning, text=warning.public, redacted=None) for warning in warnings]


def _public_run(run: Run) -> Run:
    """Return a copy of the run that has only the public form of everything."""
    stored = run.manifest
    manifest = replace(
        stored,
        plan=_public_plan(stored.plan),
        warning_notes=_public_warnings(stored.warning_notes),
        arguments=_public_arguments(stored.arguments) if stored.arguments else None,
        command=None,
    )
    if cluster := stored.cluster:
        units = [
            replace(unit, plan=_public_plan(unit.plan), warning_notes=_public_warnings(unit.warning_notes))
            for unit in cluster.units
        ]
        manifest.cluster = replace(cluster, units=units, warning_notes=_public_warnings(cluster.warning_notes))
    names = case_names(run.rows)
    rows = [_public_row(run, row, names) for row in run.rows]
    return replace(run, manifest=manifest, rows=rows, renamed={**run.renamed, **names})


def shown(run: Run, scrub: Scrubber, private: bool) -> Run:
    """Return the run as its pages show it. With `private`, the user's own text is kept.

    The run is scrubbed in both cases, since an old or a copied run may not have been scrubbed when it was stored.
    """
    if not private:
        run = _public_run(run)
    stored = run.manifest
    manifest = replace(
        stored,
        command=scrub.within(stored.command),
        arguments=stored.arguments.changed(scrub) if stored.arguments else None,
        warning_notes=[warning.changed(scrub) for warning in stored.warning_notes],
    )
    return replace(run, manifest=manifest, rows=list(map(scrub.row, run.rows)))


def log_name(row: Row) -> str:
    """Return the path of the row's log within the run's published folder."""
    return f"logs/{digest.slug(row.case)}.txt"


def logs(run: Run, scrub: Scrubber, private: bool) -> dict[str, str]:
    """Return the scrubbed text of each log that may be published, keyed by case. `run` comes from `shown`."""
    rows = (row for row in run.rows if row.log and (private or not ran_own_code(run, row)))
    return {row.case: scrub(decoding.plain(text)) for row in rows if (text := run.read_file(row.log))}


def _csv_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value


def downloads(run: Run, log_names: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file that the run's page offers for download.

    `log_names` holds the path of each published log, keyed by case. The CSV file has an extra column with the run's id,
    so that the files of several runs can be concatenated.
    """
    rows = [runs.flat(replace(row, log=log_names.get(row.case))) for row in run.rows]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*(field.name for field in fields(Row)), "run"])
    writer.writerows([*map(_csv_cell, row.values()), run.id] for row in rows)
    yield "cases.csv", text.getvalue().encode()
    yield "cases.parquet", runs.to_parquet(Row, rows)
    yield (
        "samples.parquet",
        runs.to_parquet(Sample, (sample._asdict() for calls in run.samples.values() for sample in calls)),
    )


def export(run: Run, results: Path) -> None:
    """Store the public form of the run in another results folder.

    The copy has the logs that a page would show, and the drawings of boxes on built-in images. It has no diagnosis and
    no reproduction, since those quote the model's source.
    """
    scrub = Scrubber(published=True)
    run = shown(run, scrub, private=False)
    files: dict[str, str] = {}

    def kept(folder: str, row: Row, suffix: str, text: str | None) -> str | None:
        if not text:
            return None
        files[path := f"{folder}/{digest.slug(f'{row.case}/{row.platform}')}{suffix}"] = text
        return path

    rows = []
    for part in run.parts:
        texts = logs(part, scrub, private=False)
        for row in part.rows:
            log = kept("logs", row, ".txt", texts.get(row.case))
            boxes = kept("boxes", row, ".json", None if saw_own_images(part, row) else run.read_file(row.boxes_file))
            rows.append(replace(row, log=log, boxes_file=boxes, diagnosis=None, repro=None))
    replace(run, rows=rows).store_copy(results, files)
