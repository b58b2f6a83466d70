"""Real runs of the released manual's programs: what they print and store, and what a third party's backend gets."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

pytestmark = pytest.mark.slow

DATA = Path(__file__).parent / "data"
ROW = """model backend device precision threads batch size options dynamic end_to_end case heat machine platform version
status stage symptom reason note log error error_budget tolerance inputs_compared boxes_compared boxes_missing
boxes_extra boxes_moved boxes_relabelled boxes_file metric metric_value metric_change pictures latency_ms p90_ms p99_ms
examples_per_s host_latency_ms postprocess_ms baseline speedup speedup_low speedup_high verdict rank vs_fastest
vs_fastest_low vs_fastest_high noise_call noise_round noise_process build_s cached first_call_ms build_memory_mb
run_memory_mb gpu_memory_mb graph_breaks recompilations cause why fix blame culprit operator source_line repro
diagnosis dims task metric_change_low metric_change_high first_token_ms tokens_per_s device_ms cuda_graph"""
RUN = "format_version id kind started finished command plan seed warnings machine packages torch"
MODEL = "digest inputs inputs_digest weights pictures options remarks named_backends cache"
SUITE = """
    backends = ["onnxruntime", "acme_exported", "acme_onnx", "acme_absent"]
    threads = 1

    [[models]]
    model = "../detector.py"
    images = "../photos"
    labels = "../coco.json"
    tolerance = "0.01%"
"""
SMALL = "--device", "cpu", "--threads", "1", "--inputs", "2"


@pytest.fixture(scope="module")
def user(shared_sandbox):
    """Calls the command in a folder with the user's files, and with the third party's package installed."""
    shutil.copytree(DATA / "user", shared_sandbox.folder, dirs_exist_ok=True)
    path = os.pathsep.join(filter(None, [str(shared_sandbox.folder / "site"), os.environ.get("PYTHONPATH")]))

    def call(*arguments, status=0):
        out, err = shared_sandbox.call(*arguments, "--json", status=status, PYTHONPATH=path)
        return json.loads(out) if out else err

    return call


def stored(sandbox, answer):
    folder = sandbox.folder / "results" / answer["run"]
    assert all(row.keys() >= set(ROW.split()) for row in answer["results"])
    rows = {row["backend"]: row for row in answer["results"]}
    return SimpleNamespace(
        id=answer["run"], folder=folder, rows=rows, info=json.loads((folder / "run.json").read_text())
    )


@pytest.fixture(scope="module")
def run(shared_sandbox, user):
    backends = [f"--backend={name}" for name in ("acme", "traced.py", "shifted.py", "refuses.py")]
    return stored(shared_sandbox, user("run", "detector.py", *backends, "--option", "acme.level=2", "--quick", *SMALL))


@pytest.fixture(scope="module")
def check(shared_sandbox, user):
    """It exits 1 because a backend that it names is unavailable."""
    (photos := shared_sandbox.folder / "photos").mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "nut"}]}
    for number in (1, 2):
        pixels = np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((64, 64), Image.Resampling.NEAREST).save(photos / f"{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png", "width": 64, "height": 64})
        box = {"bbox": [2, 2, 12, 11], "area": 132, "iscrowd": 0}
        coco["annotations"].append({"id": number, "image_id": number, "category_id": 2, **box})
    shared_sandbox.write("coco.json", json.dumps(coco))
    suite = shared_sandbox.write("suites/parts.toml", SUITE)
    return stored(shared_sandbox, user("check", "--suite", suite, "--device", "cpu", "--inputs", "2", status=1))


def test_list(user):
    answer = user("list", "--device", "cpu")
    assert answer["device"] == "cpu"
    assert set(answer["suites"]) >= {"detection", "classification", "all", "pitfalls", "text", "generation", "gpu"}
    models = {"fcos", "yolov7", "resnet50", "proxylessnas", "fcos_bn", "monodle"}
    assert {model["name"] for model in answer["models"]} >= models
    backends = {backend["name"]: backend for backend in answer["backends"]}
    assert backends.keys() >= {
        *("eager", "inductor", "inductor:max-autotune", "inductor:reduce-overhead", "inductor:aot", "onnxruntime"),
        *("onnxruntime:unoptimised", "openvino", "tensorrt", "torchscript", "tvm", "tvm:stock"),
        *("tensorrt:build", "coreml", "coreml:traced", "eager:channels-last", "executorch"),
    }
    assert backends["acme"].items() >= {"available": True, "version": "1.0", "reason": None}.items()
    absent = {"available": False, "version": None, "reason": "Acme's driver is missing; install it."}
    assert backends["acme_absent"].items() >= absent.items()


def test_a_correct_row(run):
    row = run.rows["traced"]
    asked = {"model": "detector", "device": "cpu", "precision": "fp32", "threads": 1, "batch": 2, "size": "32x32"}
    assert row.items() >= (asked | {"options": {}, "dynamic": False, "end_to_end": False, "heat": None}).items()
    assert (row["status"], row["inputs_compared"], row["verdict"], row["rank"]) == ("ok", 2, None, None)
    assert row["error"] <= row["error_budget"] and row["boxes_compared"] > 0
    calls = pq.read_table(run.folder / "samples.parquet", filters=[("case", "==", row["case"])])["duration_ns"]
    assert row["examples_per_s"] == pytest.approx(2e9 * len(calls) / sum(calls.to_pylist()))
    assert all(row[name] > 0 for name in ("postprocess_ms", "first_call_ms", "build_s"))
    assert row["baseline"] == run.rows["eager"]["case"] and run.rows["eager"]["speedup"] == 1
    assert row["machine"] in row["platform"]


def test_a_failed_row(run):
    row = run.rows["refuses"]
    assert (row["status"], row["stage"], row["symptom"], row["cause"]) == ("failed", "compile", "error", "unknown")
    assert "no kernel for this model" in row["reason"]
    assert row["log"].startswith("logs/") and "no kernel for this model" in (run.folder / row["log"]).read_text()


def test_a_wrong_row(run):
    row = run.rows["shifted"]
    assert (row["status"], row["stage"], row["latency_ms"]) == ("wrong", "verify", None)
    assert row["error"] > row["error_budget"]
    assert sum(row[f"boxes_{kind}"] for kind in ("missing", "extra", "moved", "relabelled")) > 0
    assert row["boxes_file"].startswith("boxes/")
    picture = json.loads((run.folder / row["boxes_file"]).read_text())
    assert picture.keys() >= {"input", "picture", "size", "jpeg", "faults"}
    assert base64.b64decode(picture["jpeg"]).startswith(b"\xff\xd8")
    assert picture["faults"][0].keys() >= {"kind", "wanted", "wanted_label", "got", "got_label"}


def test_run_json(run):
    assert run.info.keys() >= set(RUN.split())
    assert (run.info["id"], run.info["kind"], run.info["finished"]) == (run.id, "run", True)
    assert run.info["command"][:3] == ["torchderby", "run", "detector.py"]
    assert "torch" in run.info["packages"] and "commit" in run.info["torch"]
    (model,) = run.info["plan"]["models"]
    assert model.keys() >= set(MODEL.split())
    assert model["inputs"] == ["float32[2, 3, 32, 32]"]
    assert set(model["named_backends"]) == {"acme", "traced", "shifted", "refuses"}
    assert not (run.folder / "resume.json").exists()


def test_the_tables_and_the_page(run, shared_sandbox):
    cases, samples = (pq.read_table(run.folder / f"{name}.parquet") for name in ("cases", "samples"))
    rows = {
        row["backend"]: row | {name: json.loads(row[name] or "null") for name in ("options", "scope")}
        for row in cases.to_pylist()
    }
    assert rows == run.rows
    assert set(samples.column_names) >= {"case", "process", "round", "call", "started_ns", "duration_ns"}
    assert set(samples["case"].to_pylist()) == {row["case"] for row in rows.values() if row["status"] == "ok"}
    for table in (cases, samples):
        assert int(table.schema.metadata[b"format_version"]) == run.info["format_version"]
    assert "acme" in (shared_sandbox.folder / "reports" / run.id / "index.html").read_text()


def test_a_plug_in_with_every_method(run):
    row = run.rows["acme"]
    assert row["status"] == "ok", row["reason"]
    assert (row["version"], row["options"], row["graph_breaks"], row["recompilations"]) == ("1.0", {"level": 2}, 3, 2)
    assert row["latency_ms"] > 0 and "Built at level 2 for 1 shapes." in row["note"]
    assert "Acme runs on the cpu." in json.dumps([row, run.info])


def test_a_plug_in_refuses_an_option(user):
    flags = "--backend", "acme", "--option", "acme.level=9"
    assert "Acme has levels 1 and 2" in user("check", "detector.py", *flags, *SMALL, status=2)


def test_a_plug_in_serves_several_shapes_or_declines(user):
    flags = "--backend", "acme", "--backend", "acme_static", "--dynamic", "--batch", "2,3"
    rows = {
        (row["backend"], row["batch"]): row for row in user("check", "tiny.py", *flags, *SMALL, status=1)["results"]
    }
    for batch in (2, 3):
        served, declined = rows["acme", batch], rows["acme_static", batch]
        assert (served["status"], served["dynamic"]) == ("ok", True)
        assert f"batch {batch}" in served["heat"] and "for 2 shapes" in served["note"]
        assert (declined["status"], declined["reason"]) == ("unavailable", "Acme builds for one shape in fp32.")


def test_plug_ins_that_read_files_only_build_or_cannot_run(check):
    statuses = {name: row["status"] for name, row in check.rows.items() if name.startswith("acme")}
    assert statuses == {"acme_exported": "ok", "acme_onnx": "built", "acme_absent": "unavailable"}
    assert check.rows["acme_absent"]["reason"] == "Acme's driver is missing; install it."


def test_a_check_of_a_suite_with_labels(check):
    row = check.rows["onnxruntime"]
    assert (check.info["kind"], row["status"], row["latency_ms"], row["tolerance"]) == ("check", "ok", None, 1e-4)
    assert row["metric"].startswith("mAP") and row["pictures"] == 2
    assert 0 < row["metric_value"] <= 1 and row["metric_change"] == pytest.approx(0)


def test_a_saved_folder_runs_without_torchderby(check, user, shared_sandbox):
    answer = user("save", check.id, "detector", "onnxruntime", "deploy")
    assert (answer["run"], answer["case"], answer["folder"]) == (check.id, check.rows["onnxruntime"]["case"], "deploy")
    assert set(answer["files"]) >= {"run.py", "runtime.py", "requirements.txt"}
    assert "onnxruntime" in (shared_sandbox.folder / "deploy" / "requirements.txt").read_text()
    shared_sandbox.write("absent/suites.py", "raise ImportError('torchderby is not installed')")
    shared_sandbox.write("absent/harness.py", "raise ImportError('torchderby is not installed')")
    printed = subprocess.check_output(
        [sys.executable, "deploy/run.py", "photos/1.png", "photos/2.png"],
        cwd=shared_sandbox.folder,
        env=os.environ | {"PYTHONPATH": "absent"},
    )
    assert [bool(json.loads(line)["detections"]) for line in printed.splitlines()] == [True, True]


def test_the_caches_entries(run, torchderby, shared_sandbox, here):
    shutil.copytree(shared_sandbox.folder / "cache", here / "cache")
    answer = torchderby.json("cache")
    assert answer["size_mb"] == pytest.approx(sum(entry["size_mb"] for entry in answer["entries"]))
    assert all(entry.keys() >= {"key", "model", "content", "size_mb", "used"} for entry in answer["entries"])
    assert "detector" in {entry["model"] for entry in answer["entries"]}
    cleared = torchderby.json("cache", "clear")
    assert (set(cleared["removed"]), cleared["entries"]) == ({entry["key"] for entry in answer["entries"]}, [])


def test_explain(user, shared_sandbox):
    explained = stored(
        shared_sandbox, user("explain", "tiny.py", "--backend=traced.py", "--backend=no_relu.py", *SMALL)
    )
    row = explained.rows["traced"]
    assert row["status"] == "ok" and row["diagnosis"].startswith("diagnoses/")
    diagnosis = json.loads((explained.folder / row["diagnosis"]).read_text())
    assert diagnosis.keys() >= {"slowdowns", "on_the_cpu", "profile", "total_ms", "baseline_ms"}
    assert diagnosis["profile"] and diagnosis["total_ms"] > 0

    row = explained.rows["no_relu"]
    assert (row["status"], row["blame"], row["culprit"]) == ("failed", "backend", "2")
    assert "relu" in row["operator"].lower()
    assert json.loads((explained.folder / row["diagnosis"]).read_text()).keys() >= {"parts", "builds", "code"}
    files = {path.name for path in (explained.folder / row["repro"]).iterdir()}
    assert row["repro"].startswith("repros/") and files >= {"repro.py", "inputs.pt", "requirements.txt", "report.md"}


def test_calibrate(user, shared_sandbox):
    answer = user("calibrate", "tiny.py", "--slowdown", "10%", "--quick", *SMALL)
    assert answer.keys() >= {"warnings", "noise_floor", "smallest_change", "noise_call", "noise_round", "noise_process"}
    assert answer["slowdown"] == 0.1
    assert [row["status"] for row in stored(shared_sandbox, answer).rows.values()] == ["ok"] * 3


def test_an_interrupted_check_exits_130_and_resumes(sandbox):
    sandbox.write(
        "waits.py",
        f"""
        import pathlib, time

        def compile(module, example_inputs):
            if not (mark := pathlib.Path({str(sandbox.folder / "waiting")!r})).exists():
                mark.touch()
                time.sleep(300)
            return module
        """,
    )
    process = sandbox.start("check", "tiny.py", "--backend", "waits.py", *SMALL)
    sandbox.wait_until((sandbox.folder / "waiting").exists, process)
    os.kill(process.pid, signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    (folder,) = (sandbox.folder / "results").glob("*Z-*")
    assert not json.loads((folder / "run.json").read_text())["finished"] and (folder / "resume.json").exists()
    resumed = stored(sandbox, json.loads(sandbox.call("check", "--resume", "latest", "--json")[0]))
    assert resumed.folder == folder and resumed.info["finished"]
    assert {name: row["status"] for name, row in resumed.rows.items()} == {"eager": "ok", "waits": "ok"}


def test_a_released_run_compares_with_a_new_one(run, torchderby, store, released_run):
    new = store(run.folder)
    answer = torchderby.json("compare", released_run, new, status=1)
    changes = {change["backend"]: change for change in answer["changes"]}
    assert answer["status_only"]
    assert {name: change["change"] for name, change in changes.items()} == {
        **dict.fromkeys(("eager", "traced", "refuses"), "same"),
        **{"shifted": "broke", "onnxruntime": "removed", "acme": "added"},
    }
    assert (changes["shifted"]["old"]["status"], changes["shifted"]["new"]["status"]) == ("ok", "wrong")


def test_released_runs_are_shown_beside_a_new_one(run, torchderby, store, released_run):
    names = [released_run, store(DATA.parents[1] / "fixtures" / "runs" / "format-6"), store(run.folder)]
    assert torchderby.json("report", *names)["runs"] == names
    published = torchderby.json("publish")["runs"]
    assert all(any(shown.startswith(name) for shown in published) for name in names)
