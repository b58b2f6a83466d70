import json
import re

import pytest

# Its time is steady on any machine.
SLEEPS = """
import time, torch

class Net(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.01)
        return 2 * x

def build():
    return Net().eval(), (torch.randn(4),)
"""
SHIFTED = """
def compile(module, example_inputs):
    def call(x):
        rows = module(x)
        rows[..., 0] += 1
        return rows
    return call
"""


@pytest.mark.slow
@pytest.mark.timed
def test_calibrate_reports_its_floor_and_an_unreached_resolve(sandbox):
    flags = "--slowdown=50%", "--resolve=0.001%", "--budget=5", "--threads=1", "--device=cpu", "--json"
    out, err = sandbox.call("calibrate", sandbox.write("sleeps.py", SLEEPS), *flags)
    answer = json.loads(out)
    assert [row["backend"] for row in answer["results"]] == ["eager", "eager:again", "eager:slowed"]
    assert (answer["slowdown"], answer["results"][2]["verdict"]) == (0.5, "slower")
    assert 0 < answer["noise_floor"] < answer["smallest_change"]
    assert f"Noise floor: ±{answer['noise_floor']:.1%}" in err
    assert any("raise --budget above 5 s" in warning for warning in answer["warnings"])
    sandbox.call("report", status=2)  # a calibration is never the latest run


@pytest.mark.slow
def test_wrong_boxes_are_drawn_on_the_picture(sandbox):
    backends = [sandbox.write("shifted.py", SHIFTED)]
    folder, rows = sandbox.race(
        "check", "yolov7", "--quick", "--inputs=2", "--tolerance=1e-3", backends=backends, status=1
    )
    row = rows["yolov7", "shifted"]
    assert (row["tolerance"], row["error_budget"], row["inputs_compared"]) == (1e-3, 1e-3, 2)
    assert row["boxes_moved"] == row["boxes_compared"] > 0
    assert re.search(r"all in \[:, :, 0\].* is moved by 1 px", row["reason"])
    faults = json.loads((folder / row["boxes_file"]).read_text())["faults"]
    page = (sandbox.folder / "reports" / folder.name / "index.html").read_text()
    assert page.count('<rect class="moved"') == page.count('<rect class="moved reference"') == len(faults) > 0
    assert "data:image/jpeg;base64,/9j/" in page
