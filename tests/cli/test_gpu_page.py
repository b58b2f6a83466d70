import shutil
from dataclasses import replace
from pathlib import Path

from harness.core.manifest import GpuSettings
from harness.results import runs
from tools import gpu_table


def test_the_manual_claims_only_the_committed_runs():
    assert gpu_table.PAGE.read_text() == gpu_table.page(), "run 'python -m tools.gpu_table', and commit it"


def test_only_rows_from_a_gpu_fill_the_table(tmp_path):
    run = runs.read(shutil.copytree(Path(__file__).parents[1] / "fixtures/runs/format-8", tmp_path / "run"))
    assert "| `eager` | no stored run |" in gpu_table.page(tmp_path)
    eager = run.rows[0]
    run.manifest.machine = replace(run.manifest.machine, gpu="A card")
    run.manifest.gpu = GpuSettings(
        driver="580.1", max_sm_mhz=None, max_memory_mhz=None, power_limit_w=None, mig=None, compute_mode=None
    )
    run.save_manifest()
    run.put(replace(eager, device="cuda"), replace(eager, case="2", device="cuda", backend="tvm", status="failed"))
    page = gpu_table.page(tmp_path)
    assert f"| `eager` | {eager.version} | {eager.model} |" in page
    assert f"| {eager.model} (`failed`) |" in page
    assert "| `onnxruntime` | no stored run |" in page
    assert "| A card | 580.1 |" in page
