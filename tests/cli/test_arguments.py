import json
import subprocess
import sys

import pytest

from harness.cli import main as cli
from harness.runner.options import run_options

DEFAULTS = {
    **dict.fromkeys(("suite", "device", "threads", "batch", "size", "cache")),
    **{"verb": "run", "models": (), "backends": (), "precision": "fp32", "timeout": 9, "quick": False},
    **{"results": "results", "reports": "reports"},
}


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("", "required: COMMAND"),
        ("race", "invalid choice: 'race'"),
        ("run --fast", "--fast"),
        ("run --backend onnx", "unknown backend 'onnx': did you mean 'onnxruntime'?"),
        ("run yolo", "did you mean 'yolov7'?"),
        ("run detection", "--suite detection"),
        ("run --suite detect", "did you mean 'detection'?"),
        ("run --size 640", "--size '640'"),
        ("run --size 0x64", "--size '0x64'"),
        ("run --batch 0", "--batch 0"),
        ("run --threads two", "--threads"),
        ("run --threads 0", "--threads 0"),
        ("run --timeout nan", "--timeout nan"),
        ("run --device tpu", "--device 'tpu'"),
        ("run --precision fp8", "--precision 'fp8'"),
        ("run absent.py", "cannot read absent.py"),
        ("run broken.py", "not valid Python"),
        ("run tiny.py:make", "does not define make()"),
        ("run --precision fp32,half", "--precision 'half' is not one of fp32, tf32"),
        ("run --batch 1,,4", "--batch ''"),
        ("run --size 64x64,64", "--size '64'"),
        ("run --dynamic", "--dynamic needs several shapes"),
        ("run --dynamic --batch 2,2", "--dynamic needs several shapes"),
        ("run --option workspace_mb=3", "is not BACKEND.NAME=VALUE"),
        ("run --option tensorrt.workspace_mb", "is not BACKEND.NAME=VALUE"),
        ("run --option openvino.NUM_STREAMS=1", "'openvino', which is not among the backends"),
        ("run --int8-budget 2%", "without --precision int8"),
        ("calibrate --batch 1,2", "one value for --batch"),
        ("run --suite ~nosuchuser/x.toml", "cannot read the suite"),
        ("run tiny.py other/tiny.py", "two models are named 'tiny'"),
        ("run --backend tiny.py", "does not define compile(module, example_inputs)"),
        ("run --backend eager.py", "two backends are named 'eager'"),
        ("check --results tiny.py/runs", "is not a folder"),
        ("check --tolerance loose", "--tolerance 'loose'"),
        ("check --tolerance 0", "--tolerance '0'"),
        ("check --inputs 1", "--inputs 1"),
        ("check --inputs 100000000", "more than 10,000"),
        ("check --lock other", "is a folder"),
        ("run --resolve 2", "like 2% or 0.02"),
        ("run --resolve 2% --quick", "cannot go with --quick"),
        ("run --budget -1", "--budget -1"),
        ("calibrate --slowdown 0%", "--slowdown '0%'"),
        ("calibrate --backend tvm --backend eager", "one backend"),
        ("calibrate fcos yolov7", "yolov7"),
        ("run absent.onnx", "cannot read absent.onnx"),
        ("run best.pt", "add --weights best.pt"),
        ("run keras:resnet", "unknown library 'keras'"),
        ("run own.toml", "use --suite own.toml"),
        ("run --suite absent.toml", "cannot read the suite absent.toml"),
        ("run --weights absent.pt", "--weights absent.pt: there is no such file"),
        ("run fcos yolov7 --weights tiny.py", "fits one model"),
        ("run --images tiny.py", "is not a folder"),
        ("run --labels tiny.py", "needs --images"),
        ("run --score 35", "--score 35.0 must be a number from 0 to 1"),
        ("run --max-boxes 0", "--max-boxes 0"),
        ("run --size 100000x100000", "limit of 8,192 pixels a side"),
        ("run --size 8000x8000 --batch 64", "limit is 500,000,000"),
        ("run --backend tvm@nowhere/python", "neither a Python"),
        ("save latest tiny eager kept", "no finished run"),
        ("report", "no finished run"),
        ("report nope", "unknown run 'nope'"),
    ],
)
def test_a_bad_argument_gets_one_line_before_any_work(sandbox, monkeypatch, capsys, command, said):
    sandbox.write("broken.py", "def build(:")
    sandbox.write("other/tiny.py", "def build(): ...")
    sandbox.write("eager.py", "def compile(module, inputs): ...")
    monkeypatch.chdir(sandbox.folder)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *_, **__: pytest.fail("work began"))
    assert cli.main(command.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert said in err


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("raise KeyError('lost')", "KeyError: 'lost'"),
        ("return torch.nn.ReLU()", "returned ReLU, not (module, example_inputs)"),
        ("return torch.nn.Linear(3, 3), (torch.ones(2),)", "cannot run its example inputs"),
    ],
)
def test_a_bad_model_is_refused_before_any_build(sandbox, body, said):
    out, err = sandbox.call(
        "run", sandbox.write("bad.py", f"import torch\ndef build(): {body}"), "--backend=eager", status=2
    )
    assert (out, err.count("\n")) == ("", 1)
    assert "bad.py" in err
    assert said in err
    assert not (sandbox.folder / "results").exists()


def test_defaults():
    bare = run_options.make(**DEFAULTS)
    assert [(one.title, one.model.size) for one in bare.configs] == [("proxylessnas", (224, 224))]
    assert [backend.name for backend in bare.backends] == ["eager", "inductor", "onnxruntime", "tensorrt", "tvm"]
    quick = DEFAULTS | {"quick": True, "suite": "detection", "models": "yolov7", "backends": ["tvm", "tvm"]}
    assert [one.model.size for one in run_options.make(**quick).configs] == [(128, 128), (128, 190)]
    assert [one.model.size for one in run_options.make(**quick | {"size": "320x352"}).configs] == [(320, 352)] * 2
    assert [backend.name for backend in run_options.make(**quick).backends] == ["eager", "tvm"]


def test_list_gives_the_reason_and_the_remedy(sandbox):
    listed = json.loads(sandbox.call("list", "--json", CXX="no-such-compiler", CUDA_VISIBLE_DEVICES="")[0])
    reasons = {backend["name"]: backend["reason"] for backend in listed["backends"]}
    assert listed["suites"]["detection"] == ["fcos", "yolov7"]
    assert (reasons["eager"], reasons["onnxruntime"]) == (None, None)
    assert "install" in reasons["inductor"]
    assert "no-such-compiler" in reasons["tvm"]
    assert "GPU" in reasons["tensorrt"]


def test_without_a_gpu_cuda_is_unavailable_and_a_finding_only_by_name(sandbox):
    _, rows = sandbox.race("check", "tiny.py", device="cuda", CUDA_VISIBLE_DEVICES="")
    assert [(row["status"], row["device"]) for row in rows.values()] == [("unavailable", "cuda")] * 5
    sandbox.race("check", "tiny.py", backends=["tensorrt"], device="cuda", status=1, CUDA_VISIBLE_DEVICES="")


def test_the_parent_imports_no_compiler():
    code = (
        "import sys, harness.cli.commands, harness.cli.compare, harness.cli.listing, harness.pipeline; "
        " print(*{'torch', 'tvm', 'onnxruntime'} & {*sys.modules})"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_all_stands_for_every_backend_but_those_that_are_slow_on_purpose():
    backends = run_options.make(**DEFAULTS | {"backends": ["tvm", "all"]}).configs[0].backends
    names = [one.name for one in backends]
    assert names[:2] == ["eager", "tvm"] and len(names) == len(set(names))
    assert {"executorch", "openvino", "inductor:aot"} < set(names) and "tvm:stock" not in names
    assert [one.name for one in backends if one.by_name] == ["tvm"]  # so the others may be unavailable
