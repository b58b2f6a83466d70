"""Every cause against a message of the real tool."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness.causes import decoding, known, reading
from harness.core.errors import Failure

HERE = Path(__file__).parent
QUOTED = [
    pytest.param(name, quote, id=name)
    for file in sorted((HERE / "quoted").glob("*.toml"))
    for name, quotes in tomllib.loads(file.read_text(encoding="utf-8")).items()
    for quote in quotes
]
# These have no message of a tool's. tests/explain/test_compilers.py holds that each is met in a real search.
SEARCHED = {name for name, cause in known.causes().items() if cause.wrong_answer_from} | {"timeout"}
PROVOKED = [
    name.replace("_", "-") for name in re.findall(r"@provokes\ndef (\w+)", (HERE / "provocations.py").read_text())
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    subprocess.run([sys.executable, HERE / "provocations.py", folder, *PROVOKED], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", PROVOKED)
def test_the_real_tools_message_is_recognised(logs, name):
    with (logs / f"{name}.log").open("rb") as log:
        found = reading.read(decoding.pieces(log, name))
    cause = known.causes()[name]
    if cause.kind == "notice":
        assert (found.findings, found.notes) == ([], [cause.cause])
        return
    of_its_kind = {
        one.cause for one in found.findings if one.kind == "failure" or cause.kind != "failure" or cause.refines
    }
    assert of_its_kind == {name}, (logs / f"{name}.log").read_text()
    assert all(re.search(r"\.py:\d+$", one.place) for one in found.findings if one.kind == "slowdown")


@pytest.mark.parametrize(("name", "quote"), QUOTED)
def test_a_quoted_message_is_recognised(name, quote):
    findings = reading.read([quote["log"]]).findings
    assert [one.cause for one in findings] == [name]
    assert quote.get("says", "") in f"{findings[0].summary} {findings[0].fix}"


def test_every_cause_has_a_message():
    assert {*PROVOKED, *SEARCHED, *(quoted.id for quoted in QUOTED)} == set(known.causes())


@pytest.mark.parametrize(
    "line",
    [
        "except torch.cuda.OutOfMemoryError:",
        "TypeError: only 0-dimensional arrays can be converted to Python scalars",
        "DecodeError: Error parsing message with type 'tensorflow.GraphDef'",
        "[TRT] [I] No importer registered for op: TRTInstanceNormalization. Attempting to import as plugin.",
        "Could not load dynamic library 'libnvinfer_plugin.so.7'; dlerror: libnvinfer_plugin.so.7: cannot open shared "
        "object file: No such file or directory",
        "UserWarning: Constant folding in symbolic shape inference fails: Expected all tensors to be on the same "
        "device, but found at least two devices, cpu and cuda:0!",
        # TensorRT-RTX builds without a driver, and prints this beside any other error.
        "Error Code 1: Cuda Runtime (In catchCudaError at checkMacros.cpp:250 (cudaError 35: CUDA driver version is "
        "insufficient for CUDA runtime version))",
        'Assertion failed: (inputs.at(0).is_tensor()) && "The input tensor cannot be an initializer."',
        "/usr/bin/ld: cannot find -lcudart",
        "ImportError: libGL.so.1: cannot open shared object file: No such file or directory",
    ],
)
def test_a_similar_message_gets_no_cause(line):
    assert reading.cause_of(line).cause == known.UNKNOWN


@pytest.mark.parametrize("node", ["ArgMax(11) node with name 'a:b'", "the node ArgMax_1094:ArgMax(11)"])
def test_an_operator_is_named_without_its_node(node):
    assert " for ArgMax with " in reading.cause_of(f"Could not find an implementation for {node}").summary


def test_our_own_time_out_is_recognised():
    assert reading.cause_of("It did not finish within 4 s; --timeout sets the limit.").cause == "timeout"


def test_each_entry_is_whole():
    for cause in known.causes().values():
        assert cause.source.startswith("https://") and cause.cause.endswith(".") and cause.fix.endswith(".")
        assert cause.blame in (None, "model", "exporter") and cause.refines in (None, *known.causes())
        assert set(cause.gives_way_to) <= set(known.causes())
        for pattern in cause.patterns:
            assert not (pattern.regex.groupindex and (cause.follows or cause.gives_way_to))  # one is kept per failure
            assert cause.wrong_answer_from or len(pattern.needle) >= 8  # A short one would match many logs.
            known.filled(cause.cause + cause.fix, dict.fromkeys(pattern.regex.groupindex, "x"))


@pytest.mark.parametrize(
    ("symptom", "cause"), [("crash", "crash"), ("timeout", "timeout"), ("out_of_memory", "out-of-memory")]
)
def test_a_worker_that_left_no_traceback_gets_its_cause_whatever_the_wording(symptom, cause):
    assert reading.cause_of_failure(Failure("run", symptom, "Any words at all.")).cause == cause


def test_a_log_that_lists_the_operators_of_a_wrong_answer_shows_no_cause():
    assert reading.read(["Resize(x, antialias=1)"]).findings == []
