"""A run as reports/ shows it, and its files to download.

Unless the user asks, that is without what their code printed or raised, their pictures and their file names. No pattern
catches every secret, so such text is left out whole.
"""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import PurePath
from typing import Any

from harness.backends import registry
from harness.causes import decoding, known
from harness.core.digest import slug
from harness.core.manifest import Plan, PlannedModel
from harness.core.model_spec import SYNTHETIC
from harness.core.rows import Row, Sample, variant_of
from harness.programs.registry import TASKS
from harness.results import runs
from harness.results.privacy import Scrubber
from harness.results.runs import Run
from harness.runner.options import backend_spec, schema

_FILES = {one.flag: one.metavar for one in schema.OPTIONS.values() if one.has_paths and not one.repeats}
_OUR_WORDS = ("The worker ", "It did not finish within ")  # for a crash, a lack of memory or a time-out
_BEFORE_FIGURES = ("was busy", "still warming up")  # in warnings about timing
_QUOTED = re.compile(r" ?\(.*\)", re.DOTALL)  # our notes quote errors in brackets
_EXCEPTION = re.compile(r"[A-Za-z_]\w*(?=: |$)")
_ON_PICTURES = re.compile(r"^On (?!the example|(?:fresh|generated) input).*?(?=, (?:output|eager itself)|$)", re.DOTALL)
_BLANK = re.compile(r"\{[^{}]*\}")


def _has_files(model: PlannedModel) -> bool:
    return model.pictures != "synthetic" or model.weights == "own" or bool(model.file)


def ran_own_code(run: Run, row: Row) -> bool:
    """True unless it is a built-in model on a built-in backend."""
    plan = run.manifest.plan
    model = plan.model(row.title)
    if model is None or not model.summary:  # only built-in models have one
        return True
    is_script = any(backend.is_script for backend in plan.backends if backend.name == row.backend)
    return is_script or not registry.is_built_in(variant_of(row.backend))


def saw_own_pictures(run: Run, row: Row) -> bool:
    model = run.manifest.plan.model(row.title)
    return model is None or model.pictures != "synthetic"


def without_picture_names(text: str) -> str:
    """For a text that may begin by naming the pictures of a call."""
    return _ON_PICTURES.sub("On your data", text)


def _public_reason(row: Row, reason: str) -> str:
    if row.status == "unavailable":
        return _QUOTED.sub("", reason).partition(": ")[0]
    if row.status != "failed" or reason.startswith(_OUR_WORDS):
        return reason
    kind = _EXCEPTION.match(reason)
    return f"It raised {kind[0]}." if kind else "The log has the error."


def _without_own_words(row: Row) -> Row:
    cause = known.causes().get(row.cause or "")
    why, fix = (_BLANK.sub("…", text) for text in (cause.cause, cause.fix)) if cause else (None, None)
    note = _QUOTED.sub("", row.note) if row.note else None
    reason = _public_reason(row, row.reason) if row.reason else None
    return replace(row, reason=reason, note=note, why=why, fix=fix, source_line=None, dropped_recipes=None)


def _public_row(run: Run, row: Row) -> Row:
    if ran_own_code(run, row):
        row = _without_own_words(row)
    if saw_own_pictures(run, row):
        row = replace(row, reason=row.reason and without_picture_names(row.reason), dropped_recipes=None)
    return row


def _public_word(word: str) -> str:
    """Models and backends are named after their files, so those names stay, without their folders."""
    if word.lower().endswith(".toml"):
        return "SUITE.toml"
    if "=" in word and backend_spec.names_a_file(word.partition("=")[0]):
        return f"{word.partition('=')[0]}=FILE"
    if re.search(r"\.(py(:\w+)?|pt2|onnx|pt|pth|ts|torchscript)$", word, re.IGNORECASE):
        return PurePath(word).name
    if "@" in word:
        return f"{word.partition('@')[0]}@PYTHON"
    library, colon, target = word.partition(":")
    return f"{library}:{PurePath(target).name}" if colon and target.startswith((".", "/", "~")) else word


def _public_command(words: Sequence[str]) -> Iterator[str]:
    flag = None
    for word in words:
        name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        if name and not equals:
            flag = name
            yield word
            continue
        placeholder = _FILES.get(name or flag or "")
        yield name + equals + (placeholder if placeholder and value not in (SYNTHETIC, *TASKS) else _public_word(value))
        flag = None


def _public_warning(run: Run, warning: str) -> str:
    """A model's may end with a list of its files' names, and a cluster's quote errors."""
    for lead in (f"{model.name}: " for model in run.manifest.plan.models if _has_files(model)):
        text, colon, _ = warning.removeprefix(lead).partition(": ")
        if warning.startswith(lead) and colon and not text.endswith(_BEFORE_FIGURES):
            return f"{lead}{text}."
    return _QUOTED.sub("", warning) if re.search(r"was lost \(|\) was left out", warning) else warning


def _public_plan(plan: Plan) -> Plan:
    remarks = ["Remarks on your files are left out of this page; 'torchderby report' prints them."]
    models = [replace(one, remarks=remarks) if one.remarks and _has_files(one) else one for one in plan.models]
    return replace(plan, models=models)


def _withheld(run: Run) -> Run:
    def public(warnings: list[str]) -> list[str]:
        return [_public_warning(run, warning) for warning in warnings]

    stored = run.manifest
    command = list(_public_command(stored.command or ()))
    manifest = replace(stored, plan=_public_plan(stored.plan), warnings=public(stored.warnings), command=command)
    if cluster := stored.cluster:
        units = [replace(unit, plan=_public_plan(unit.plan), warnings=public(unit.warnings)) for unit in cluster.units]
        manifest.cluster = replace(cluster, units=units, warnings=public(cluster.warnings))
    return replace(run, manifest=manifest, rows=[_public_row(run, row) for row in run.rows])


def shown(run: Run, scrub: Scrubber, private: bool) -> Run:
    """With `private`, it keeps the user's own text. An old or copied run may not have been scrubbed when stored."""
    if not private:
        run = _withheld(run)
    command, warnings = scrub.within(run.manifest.command), scrub.within(run.manifest.warnings)
    manifest = replace(run.manifest, command=command, warnings=warnings)
    return replace(run, manifest=manifest, rows=list(map(scrub.row, run.rows)))


def log_name(row: Row) -> str:
    return f"logs/{slug(row.case)}.txt"


def logs(run: Run, scrub: Scrubber, private: bool) -> dict[str, str]:
    """Those that may be shown, by case."""
    rows = (row for row in run.rows if row.log and (private or not ran_own_code(run, row)))
    return {row.case: scrub(decoding.plain(text)) for row in rows if (text := run.read_file(row.log))}


def _cell(value: Any) -> Any:
    """A spreadsheet takes a leading apostrophe to mean text, where it would otherwise run a formula."""
    formula = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r"))
    return f"'{value}" if formula else value


def downloads(run: Run, log_names: Mapping[str, str]) -> Iterator[tuple[str, bytes]]:
    """`log_names` has the published logs by case. The CSV has the run's id too, so that several can be joined."""
    rows = [runs.flat(replace(row, log=log_names.get(row.case))) for row in run.rows]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*(field.name for field in fields(Row)), "run"])
    writer.writerows([*map(_cell, row.values()), run.id] for row in rows)
    yield "cases.csv", text.getvalue().encode()
    yield "cases.parquet", runs.to_parquet(Row, rows)
    yield "samples.parquet", runs.to_parquet(Sample, (one._asdict() for calls in run.samples.values() for one in calls))
