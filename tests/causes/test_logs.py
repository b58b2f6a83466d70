import gzip
import io
import json
import sys

import pytest

from harness.causes import decoding, reading
from harness.cli.main import main

YOLO = """\
Converting PyTorch Frontend ==> MIL Ops:  92%|███▉ | 1124/1222
CoreML export failure: The updates tensor should have shape (2, 3, 80, 80, 18). Got (1, 3, 80, 80, 2)
yolo.py:150: TracerWarning: Converting a tensor to a Python boolean might cause the trace to be incorrect.
Error Code 4: Miscellaneous (IElementWiseLayer /model.105/Add: broadcast dimensions must be conformable)

Assertion failed: in[1].desc.dims.nbDims == 3 || (in[1].desc.dims.nbDims == 4 && in[1].desc.dims.d[3] == 1)
Error Code 4: Miscellaneous (IElementWiseLayer /model.105/Add_1: broadcast dimensions must be conformable)
"""
YOLO_FINDINGS = [("coreml-slice-assignment", 2), ("trt-broadcast", 4), ("trt-nms-inputs", 6)]
BREAKS = "[0/0] torch._dynamo.symbolic_convert.__graph_breaks: [DEBUG]"
FCOS = f"""\
{BREAKS} Graph break: data dependent operator: aten._local_scalar_dense.default from user code at:
{BREAKS}   File "dense_detector.py", line 129, in preprocess_image
{BREAKS}     images = ImageList.from_tensors(
{BREAKS}   File "image_list.py", line 115, in from_tensors
{BREAKS}     batched_imgs = F.pad(tensors[0], padding_size, value=pad_value).unsqueeze_(0)
[10/0] torch._dynamo.symbolic_convert: [INFO] Step 1: torchdynamo start tracing forward resnet.py:194
[10/1] torch._dynamo.symbolic_convert: [INFO] Step 1: torchdynamo start tracing forward resnet.py:194
"""


def raised(message):
    return f'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    go()\n{message}\n'


def read(data):
    return reading.read(decoding.pieces(io.BytesIO(data.encode() if isinstance(data, str) else data), "it"))


def found(data):
    return [(finding.cause, finding.line) for finding in read(data).findings]


def stamped(text):
    return "".join(f"2026-01-02T03:04:05.678Z {line}\n" for line in text.splitlines())


FORMS = {
    "plain": str.encode,
    "colours": lambda text: text.replace("must", "\x1b[1;31mmust\x1b[0m").encode(),
    "colours reset by tput": lambda text: text.replace("must", "\x1b[1mmust\x1b(B\x1b[m").encode(),
    "links": lambda text: text.replace("must", "\x1b]8;;https://example.org\x07must\x1b]8;;\x07").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16, then utf-8": lambda text: "[W:onnxruntime] ".encode("utf-16-le") + text.encode(),
    "one bad byte": lambda text: b"\xff" + text.encode(),
    "big-endian": lambda text: text.encode("utf-16-be"),
    "powershell, no-break spaces": lambda text: text.replace(" ", "\xa0").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cut in a character": lambda text: text.encode("utf-16")[:-41],
    "legacy code page": lambda text: text.replace("█", "é").encode("cp1252", "replace"),
    "timestamps": lambda text: stamped(text).encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "narrow no-break spaces": lambda text: text.replace(" ", "\u202f").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_failure_is_listed_once_in_any_form(form):
    assert found(FORMS[form](YOLO)) == YOLO_FINDINGS


def test_a_progress_bar_hides_nothing():
    assert [cause for cause, _ in found(YOLO.replace("CoreML", "50%\r99%\rCoreML"))] == list(dict(YOLO_FINDINGS))


@pytest.mark.parametrize("end", ["\r", "\r\n"])
@pytest.mark.parametrize("before", [0, 1, 2, 30])
def test_line_ends_change_nothing_at_the_end_of_a_piece(end, before):
    filler = "step\n" + "x" * ((1 << 20) - 4 - len(end) - before) + "\n"
    log = filler + YOLO.splitlines()[3] + "\n" + FCOS + raised("OSError: the disk is full")
    assert len(read(log).findings) == 4
    assert read(log.replace("\n", end)) == read(log)


def test_graph_breaks_and_recompilations_have_their_source_lines():
    places = [(finding.cause, finding.place) for finding in read(FCOS).findings]
    assert places == [("break-on-number", "image_list.py:115"), ("recompiled", "resnet.py:194")]


@pytest.mark.parametrize("dress", [str, stamped])
def test_an_unknown_failure_has_its_first_real_error_line(dress):
    chain = (
        raised("tool.Gremlin: gear 7 is stuck")
        + "\nThe above exception was the direct cause of the following exception:\n\n"
    )
    log = chain + raised("RuntimeError: it failed") + raised("RuntimeError: backend raised:\nKeyError: 'x'") + chain
    assert [(one.cause, one.line, one.message.split("Z ")[-1]) for one in read(dress(log)).findings] == [
        ("unknown", 4, "Gremlin: gear 7 is stuck"),
        ("unknown", 16, "KeyError: 'x'"),
    ]


def test_a_known_failure_hides_secondary_errors_and_no_other():
    secondary = raised("AttributeError: 'NoneType' object has no attribute 'serialize'")
    log = YOLO.splitlines()[3] + "\n[E] Engine could not be created\n" + secondary + raised("OSError: the disk is full")
    assert found(log) == [("trt-broadcast", 1), ("unknown", 10)]
    assert found(YOLO + raised("OSError: the disk is full")) == [*YOLO_FINDINGS, ("unknown", 11)]
    assert found(YOLO + "input: x\n" * 50 + "[E] --- End node ---\n[E] Engine set up failed\n") == YOLO_FINDINGS


def test_a_result_is_listed_only_where_its_cause_is_not():
    result = "[TensorRT] ERROR: Network must have at least one output\n"
    cause = "Unsupported ONNX data type: UINT8 (2)\n"
    assert found(cause + result) == [("trt-uint8", 1)]
    assert found(result + cause) == [("trt-uint8", 2)]
    assert found(cause + result + "\n" * 20 + result) == [("trt-uint8", 1), ("trt-no-output", 2)]
    assert found("[TensorRT] ERROR: gear 7 is stuck\n" + result) == [("unknown", 1), ("trt-no-output", 2)]


def test_a_cause_gives_way_to_one_that_says_more():
    missing = "[TRT] [E] 3: getPluginCreator could not find plugin: EfficientNMS_TRT version: 1\n"
    loading = "[TRT] [E] 1: Cannot deserialize plugin since corresponding IPluginCreator not found in Plugin Registry\n"
    assert found(missing) == [("trt-plugin", 1)]
    assert found(missing + loading) == [("trt-plugins-not-loaded", 2)]


def test_a_failed_command_is_secondary_to_the_error_that_it_printed():
    failed = raised("subprocess.CalledProcessError: Command '['gcc']' returned non-zero exit status 1.")
    assert found("main.c:4:10: fatal error: Python.h: No such file or directory\n" + failed) == [
        ("no-python-headers", 1)
    ]


def test_nothing_is_invented():
    log = (
        "(L__mod___conv1): Conv2d(3, 64)\nmean error: 0.01, 0 errors, 0 failed\n[1/1] Building\nEpoch [2/10]\n"
        '    raise ValueError("Unsupported padding mode: [wrap]")\n  except RuntimeError:\n'
        "x.py:1: UserWarning: Check failed softly\nconv(x, None, False\n"
    )
    assert read(log).findings == []
    assert "dump of an FX graph" in read(log).notes[0]


def test_a_message_in_listed_source_code_is_no_finding():
    log = '    363     raise ValueError(\n    364         "Exporting a ScriptModule is not supported. "\n'
    assert found(log + "UserError: gear 7 is stuck\n") == [("unknown", 3)]


def test_an_onnx_runtime_exception_is_a_failure_without_its_traceback():
    assert found("InvalidGraph: [ONNXRuntimeError] : 10 : INVALID_GRAPH : gear 7 is stuck\n") == [("unknown", 1)]


def test_a_log_without_its_exception_says_so():
    assert "missing" in read(raised("").rstrip()).findings[0].summary
    assert "Little is certain" in read("oto = OTO(model, x)\nreturn (%1)\n, None, False").findings[0].summary


def test_lines_are_counted_across_pieces():
    filler = "step done\n" * 104_850  # so that the traceback straddles the end of the first piece
    log = filler + raised("Odd: one") * 3 + "x" * 3_000_000 + "\n" + YOLO
    assert found(log) == [("unknown", 104_854), *((cause, line + 104_863) for cause, line in YOLO_FINDINGS)]


def test_a_flood_of_distinct_failures_is_cut_short():
    flood = read("".join(f"ValueError: {'ab'[n % 2] * n}\n" for n in range(1, 100)))
    assert (len(flood.findings), flood.notes) == (20, ["Only the first 20 findings of unknown are listed."])


def test_the_command_reads_a_file_or_standard_input(tmp_path, capsys, monkeypatch):
    (tmp_path / "a.log").write_text(YOLO + "\n" * 20 + "ValueError: \x07bell\n")
    assert main(["explain", "--log", str(tmp_path / "a.log")]) == 0
    out = capsys.readouterr().out
    assert "Line 4: trt-broadcast (TensorRT)" in out and "4 findings." in out and "\x07" not in out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(YOLO.encode())))
    assert main(["explain", "--log", "-", "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [(finding["cause"], finding["line"]) for finding in findings] == YOLO_FINDINGS
    assert all(finding["summary"] and finding["fix"] for finding in findings)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--log", "a.gz"], "a.gz is a binary file"),
        (["--log", "zeros.bin"], "zeros.bin is a binary file"),
        (["--log", "absent.log"], "cannot read absent.log"),
        (["--log", "."], "Is a directory"),
        (["resnet50", "--log", "a.gz"], "a MODEL cannot go with it"),
        ([], "explain needs a MODEL"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gz").write_bytes(gzip.compress(YOLO.encode()))
    (tmp_path / "zeros.bin").write_bytes(bytes(10_000))
    assert main(["explain", *arguments]) == 2
    assert said in capsys.readouterr().err
