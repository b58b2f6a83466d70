"""The scope that a verified row stores, and the note on what the scope leaves out of the listed range."""

import dataclasses
from types import SimpleNamespace

import pytest

from harness.core import records, scope
from harness.core.recipes import EXPORT_REPORT, ExportReport
from harness.core.rows import Row
from harness.runner.preparing.backend_process import Artefacts
from harness.runner.preparing.scopes import with_scope


def verified_row(folder, lengths, sizes_compared, conditions=()):
    report = ExportReport(recipe=(), is_plainest=True, dropped=[], conditions=list(conditions))
    (folder / EXPORT_REPORT).write_text(records.dumps(report))
    listed = tuple(((1, length), (1, length)) for length in lengths)
    inputs = [scope.InputRange(name, "int64", [], []) for name in ("ids", "mask")]
    info = SimpleNamespace(scope=scope.Scope(inputs=inputs), shapes=listed[0], data_shapes=())
    case = SimpleNamespace(model=SimpleNamespace(info=info, settings=SimpleNamespace(shapes=listed)))
    required = {field.name: "" for field in dataclasses.fields(Row) if field.default is dataclasses.MISSING}
    artefacts = Artefacts(export=SimpleNamespace(folder=folder))
    return with_scope(Row(**required | {"status": "ok"}), case, artefacts, sizes_compared)


def admitted(row):
    return [length for length in range(4, 17) if scope.admits(row.scope.conditions, ((1, length), (1, length)))]


def test_the_exports_conditions_are_stored_and_named(tmp_path):
    row = verified_row(tmp_path, (4, 16), 2, ["shapes[1][1] == shapes[0][1]", "shapes[0][1] % 4 == 0"])
    assert (row.scope.inputs[1].least, row.scope.inputs[1].most, admitted(row)) == ([1, 4], [1, 16], [4, 8, 12, 16])
    assert "ids.shape[1] % 4 == 0" in row.note and "mask" not in row.note


def test_without_a_comparison_inside_the_range_only_the_listed_shapes_are_in_scope(tmp_path):
    row = verified_row(tmp_path, (4, 9, 16), 0)
    assert admitted(row) == [4, 9, 16] and "only at those" in row.note


@pytest.mark.parametrize(("lengths", "sizes_compared"), [((4, 16), 7), ((4, 5), 0), ((4,), 0)])
def test_a_range_that_is_verified_throughout_has_no_condition_and_no_note(tmp_path, lengths, sizes_compared):
    row = verified_row(tmp_path, lengths, sizes_compared)
    assert (row.scope.conditions, row.note) == ([], None)
