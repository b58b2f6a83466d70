"""Small models after public bug reports, through the real compilers. expected.json holds for the locked versions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CASES = json.loads((HERE / "expected.json").read_text())


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, HERE / "one_worker.py", folder, *CASES], check=True)
    return json.loads((folder / "rows.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_each_backend_gets_its_true_status(rows, name):
    assert {backend: row["status"] for backend, row in rows[name].items()} == CASES[name]["truth"], rows[name]


def test_a_wrong_row_says_where_and_how_far(rows):
    row = rows["bilinear_fractional_scale"]["tvm"]
    assert "at [0, 0, 4, 2] where the reference has" in row["reason"] and "98 of 98 values are off" in row["reason"]
    assert f"error {row['error']:.1e}, allowed {row['error_budget']:.1e}" in row["reason"]


def test_changes_to_a_model_are_noted(rows):
    assert "switched to eval" in rows["forgot_eval"]["tvm"]["note"]
    assert rows["circular_conv"]["inductor"]["recipe"] == []  # it fails with freezing


def test_the_command_reports_the_exporters_faults(sandbox):
    models = [str(HERE / "models" / f"{name}.py") for name in ("avgpool_divisor", "data_dependent_branch")]
    _, rows = sandbox.race("check", *models, backends=["onnxruntime", "tvm"], status=1)
    for backend in ("onnxruntime", "tvm"):
        assert rows["avgpool_divisor", backend]["status"] == "wrong"
        failed = rows["data_dependent_branch", backend]
        assert (failed["status"], failed["stage"]) == ("failed", "export")
        assert "data-dependent" in failed["reason"]
