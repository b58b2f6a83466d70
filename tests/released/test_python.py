"""The released manual's Python names."""

import inspect
from pathlib import Path

import pytest
import torch
from PIL import Image

import harness
import suites

WORDS = [
    *("suite", "device", "threads", "precision", "batch", "size", "dynamic", "end_to_end", "int8_budget", "weights"),
    *("classes", "score", "iou", "max_boxes", "images", "labels", "tolerance", "resolve", "memory_limit"),
    *("cache_limit", "resume", "cluster", "on", "data", "dims", "task", "new_tokens", "max_latency"),
]
BAD = dict.fromkeys(WORDS, ("nonesuch", "nonesuch")) | {
    "backends": (["nonesuch"], "nonesuch"),
    "options": ({"nonesuch": 1}, "nonesuch"),
    **dict.fromkeys(("timeout", "budget", "inputs"), (-17, "-17")),
    **dict.fromkeys(("results", "reports", "cache", "lock"), ("tiny.py/below", "tiny.py is not a folder")),
}


def test_the_public_names():
    assert set(harness.__all__) >= {
        *("run", "check", "save", "plot", "compile_for_tvm"),
        *("Workload", "Backend", "Runnable", "Settings", "BadInput", "CheckFailed"),
    }
    assert all(callable(getattr(harness, name)) for name in harness.__all__)
    assert issubclass(harness.BadInput, ValueError) and issubclass(harness.CheckFailed, AssertionError)


@pytest.mark.parametrize(
    ("name", "positional", "keywords"),
    [
        ("run", "models inputs", "data"),
        ("check", "models inputs", "data"),
        ("save", "run model backend folder", "force results cache"),
        ("plot", "rows kind", "results"),
        ("compile_for_tvm", "model threads shapes cpu", ""),
    ],
)
def test_the_functions_take_their_arguments_by_place_and_by_name(name, positional, keywords):
    signature = inspect.signature(getattr(harness, name))
    assert list(signature.parameters)[: len(positional.split())] == positional.split()
    signature.bind(*positional.split(), **dict.fromkeys(keywords.split()))
    signature.bind(**dict.fromkeys(f"{positional} {keywords}".split()))


@pytest.mark.parametrize("name", ["run", "check"])
def test_an_unknown_keyword_is_a_type_error(here, name):
    with pytest.raises(TypeError, match="nonesuch"):
        getattr(harness, name)("yolov7", nonesuch=1)


@pytest.mark.parametrize("keyword", BAD)
def test_run_checks_the_value_of_each_keyword(here, keyword):
    value, complaint = BAD[keyword]
    with pytest.raises(harness.BadInput, match=complaint):
        harness.run("yolov7", **{keyword: value})


@pytest.mark.parametrize(
    "keywords",
    [
        {"backends": ["onnxruntime", "tvm"], "threads": 2, "quick": True, "device": "cpu", "inputs": 20},
        {"batch": [1, 6], "size": ["512x512", "640x640"], "threads": [1, 2], "precision": ["fp32", "int8"]},
        {"precision": "int8", "int8_budget": "2%", "images": "."},
        {"batch": [1, 6], "dynamic": True, "end_to_end": True, "score": 0.35, "iou": 0.65, "max_boxes": 100},
        {"options": {"tensorrt.workspace_mb": 3000}, "weights": "synthetic", "classes": 13, "suite": "detection"},
        {"tolerance": 1e-3, "resolve": "2%", "budget": 45, "timeout": 60, "memory_limit": "8GB"},
        {"data": ".", "dims": {"batch": [1, 6]}, "task": "detection", "max_latency": "20ms"},
    ],
)
def test_run_accepts_values_as_the_manual_writes_them(here, keywords):
    """Each call gets as far as its results folder, which cannot be made."""
    with pytest.raises(harness.BadInput, match=r"tiny\.py is not a folder"):
        harness.run(["yolov7", "fcos"], results=here / "tiny.py", **keywords)


def test_run_accepts_a_module_or_a_workload(here):
    module, example = torch.nn.Linear(3, 2), torch.ones(1, 3)
    workload = harness.Workload(module=module, inputs=(example,))
    for arguments in ((module, example), (module, (example,)), (module, {"input": example}), (workload,)):
        with pytest.raises(harness.BadInput, match=r"tiny\.py is not a folder"):
            harness.run(*arguments, results="tiny.py")


def test_run_gives_a_frame(released_run):
    """A run that has finished resumes without starting a worker."""
    rows = harness.run(resume=released_run)
    assert (rows.attrs["run"], rows.attrs["warnings"]) == (released_run, [])
    statuses = {"eager": "ok", "onnxruntime": "ok", "traced": "ok", "shifted": "ok", "refuses": "failed"}
    assert rows.set_index("backend")["status"].to_dict() == statuses
    assert rows.set_index("backend").loc["eager", "speedup"] == 1
    assert Path(rows.attrs["folder"]).samefile(f"results/{released_run}") and not rows.attrs["decisions"]


@pytest.mark.parametrize("kind", ["speedups", "calls", "history"])
def test_plot_gives_a_figure_of_pyplot(released_run, kind):
    from matplotlib import pyplot

    for rows in ("latest", released_run, f"results/{released_run}", harness.run(resume=released_run)):
        figure = harness.plot(rows, kind)
        assert figure.axes and pyplot.fignum_exists(figure.number)
        pyplot.close(figure)


def test_a_workload_needs_only_a_module_and_inputs():
    module, inputs = torch.nn.ReLU(), (torch.ones(1),)
    workload = harness.Workload(module=module, inputs=inputs)
    assert workload.module is module and workload.inputs is inputs and workload.kwargs == {}
    assert (workload.preprocess, workload.postprocess, workload.names) == (None, None, None)
    assert (workload.tokenizer, workload.processor, workload.task, workload.pooling) == (None, None, None, "mean")


def test_a_workload_takes_the_fields_for_texts_and_tasks():
    fields = {"tokenizer": print, "processor": print, "task": "embedding", "pooling": "cls", "normalize": True}
    for axes in ({"input": ("batch", "length")}, {"input": {1: "length"}}):
        workload = harness.Workload(module=torch.nn.ReLU(), inputs=(torch.ones(1, 2),), axes=axes, **fields)
        assert {name: getattr(workload, name) for name in fields} == fields


def test_settings_and_a_backends_defaults(tmp_path):
    class Least(harness.Backend):
        def version(self):
            return "1"

        def load(self, source, settings, folder):
            raise NotImplementedError

    backend, settings = Least(), harness.Settings(device="cpu", threads=2)
    assert (settings.device, settings.threads, settings.precision) == ("cpu", 2, "fp32")
    assert (settings.options, settings.shapes) == ({}, ())
    assert (backend.reads, backend.runs, backend.unavailable("cpu"), backend.note("cpu")) == (
        "module",
        True,
        None,
        None,
    )
    assert backend.declines("cpu", "fp32", True) is None
    assert backend.declines("cpu", "fp16", False) and backend.refuses("level", 1)
    assert backend.build(None, settings, tmp_path) is None
    assert (settings.integers, settings.chained) == ({}, False)
    assert (backend.dynamic_int8, backend.takes_torchscript, backend.times_kernels) == (False, True, True)
    assert not backend.libraries and not backend.packages("cpu") and backend.at_int8() is backend
    assert (backend.deployment("cpu"), backend.reproduction("cpu")) == (None, None)


def test_a_runnables_defaults():
    class Least(harness.Runnable):
        bind = __call__ = outputs = effective = print

    runnable = Least()
    assert (runnable.note(), runnable.recompilations(), runnable.graph_breaks()) == (None, None, None)
    assert runnable.compilations() == 0


def test_suites_load(tmp_path):
    workload = suites.load("proxylessnas")
    assert isinstance(workload, harness.Workload)
    assert workload.preprocess(Image.new("RGB", (50, 40))).shape == workload.inputs[0].shape[1:] == (3, 224, 224)
    state = workload.module.state_dict()
    torch.save({name: torch.zeros_like(value) for name, value in state.items()}, tmp_path / "best.pt")
    loaded = suites.load("proxylessnas", weights=str(tmp_path / "best.pt"))
    assert torch.equal(loaded.module(*loaded.inputs), torch.zeros(1, 1000))
    torch.save({"nonesuch": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(harness.BadInput):
        suites.load("proxylessnas", weights=str(tmp_path / "other.pt"))
