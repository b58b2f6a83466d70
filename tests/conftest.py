import json
import os
import runpy
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import psutil
import pynvml
import pytest
import torch
from hypothesis import settings

from harness.backends import needs
from harness.cli.main import main
from tests.fake_runs import FakeRuns
from tools import preloaded

pytest_plugins = ["tests.in_process", "tests.loading"]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or every build compiles and runs probes of the CPU first
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PROGRAM = shutil.which("torchderby", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
TINY = """
import torch
from torch import nn

def build():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers).eval(), (torch.randn(2, 3, 12, 10),)
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if (item.get_closest_marker("torchscript") or "torchscript" in item.name) and (lacking := needs.torchscript()):
        pytest.skip(lacking)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture of their module run in one process."""
    for item in items:
        definitions = (one for found in item._fixtureinfo.name2fixturedefs.values() for one in found)
        if any(one.scope == "module" for one in definitions):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


@pytest.fixture(scope="session", autouse=True)
def private_lock(tmp_path_factory):
    os.environ["TORCHDERBY_LOCK"] = str(tmp_path_factory.mktemp("lock") / "lock")


@pytest.fixture(autouse=True)
def same_threads():
    """Running a job or a saved model in this process sets torch's threads, and later tests would round differently."""
    threads = torch.get_num_threads()
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


class CliSandbox:
    """A user's folder, with a small model in tiny.py, from which the real command is run.

    With `fresh` that is the installed program, and otherwise a fork that has its imports already.
    """

    def __init__(self, folder: Path, cache: Path, fresh: bool):
        self.folder, self.cache, self.fresh = folder, cache, fresh
        self.before = []  # a command that runs ours
        self.write("tiny.py", TINY)

    @staticmethod
    def wait_until(condition, process=None):
        deadline = time.monotonic() + 300
        while not condition():
            assert not process or process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def survivors(self):
        """The processes that were started from here, or by such a one."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # A fork shows the environment that its server began with.
                forked = process.cwd() == str(self.folder) and "multiprocessing" in str(process.cmdline())
                if forked or process.environ().get("SANDBOX") == str(self.folder):
                    found.append(process.cmdline())
        return found

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return name

    def start(self, *arguments, **environment):
        environment = os.environ | {"XDG_CACHE_HOME": str(self.cache), "SANDBOX": str(self.folder)} | environment
        if not self.fresh and not self.before:
            return preloaded.Command(arguments, self.folder, environment)
        return subprocess.Popen(
            [*self.before, PROGRAM, *arguments],
            cwd=self.folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def call(self, *arguments, status=0, **environment):
        """`status` is the expected exit status, or a tuple of those that are allowed."""
        process = self.start(*arguments, **environment)
        out, err = process.communicate()
        assert process.returncode in (status if isinstance(status, tuple) else [status]), out + err
        return out, err

    def race(self, *arguments, backends=(), device="cpu", status=0, **environment):
        """The run's folder, and its rows by model and backend."""
        flags = [f"--backend={backend}" for backend in backends]
        out, _ = self.call(*arguments, *flags, "--device", device, "--json", status=status, **environment)
        answer = strict_json(out)
        return self.folder / "results" / answer["run"], {(r["model"], r["backend"]): r for r in answer["results"]}


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One for all the processes that run tests."""
    own = tmp_path_factory.getbasetemp()
    return (own.parent if os.environ.get("PYTEST_XDIST_WORKER") else own) / "cache"


@pytest.fixture
def sandbox(tmp_path, shared_cache, request):
    marked = request.node.get_closest_marker
    fresh = bool(marked("fresh")) or torch.cuda.is_available()  # an import may start CUDA, which no fork survives
    return CliSandbox(tmp_path, tmp_path / "cache" if marked("own_cache") else shared_cache, fresh)


@pytest.fixture(scope="module")
def shared_sandbox(tmp_path_factory):
    return CliSandbox(folder := tmp_path_factory.mktemp("sandbox"), folder / "cache", torch.cuda.is_available())


@pytest.fixture
def nvml(monkeypatch):
    """A stand-in for the driver of an idle GPU with the UUID "a". A test may change its state."""
    state = SimpleNamespace(handles={"GPU-a": "card"}, processes=[], utilisation=0, reasons=0, mode=0, free=70e9)
    state.clocks = {}
    clocks = {pynvml.NVML_CLOCK_SM: 1980, pynvml.NVML_CLOCK_MEM: 2619}

    def by_uuid(uuid):
        if uuid not in state.handles:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return state.handles[uuid]

    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetComputeMode": lambda _: state.mode,
        "nvmlDeviceGetEnforcedPowerLimit": lambda _: 700_000,
        "nvmlDeviceGetMaxClockInfo": lambda _, kind: clocks[kind],
        "nvmlDeviceGetDefaultApplicationsClock": lambda _, kind: clocks[kind],
        "nvmlDeviceGetClockInfo": lambda _, kind: (clocks | state.clocks)[kind],
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: state.reasons,
        "nvmlDeviceGetUtilizationRates": lambda _: pynvml.c_nvmlUtilization_t(gpu=state.utilisation),
        "nvmlDeviceGetMemoryInfo": lambda _: pynvml.c_nvmlMemory_t(total=int(80e9), free=int(state.free)),
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [
            SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in state.processes
        ],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, create_autospec(getattr(pynvml, name), side_effect=answer))
    monkeypatch.setattr("harness.runner.host.gpu._POLL_S", 1e-3)
    monkeypatch.setattr("harness.runner.host.gpu._SETTLE_S", 2e-3)
    return state


@pytest.fixture
def own_inductor(monkeypatch, tmp_path):
    """Inductor's settings are the process's, which a worker has to itself."""
    from torch._inductor import codecache, config

    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "inductor"))
    monkeypatch.setattr(codecache, "_precompile_header", codecache._precompile_header)
    usual = {"freezing": False, "cpp_wrapper": False, "triton.cudagraphs": False}
    with config.patch(usual), torch._dynamo.config.patch(fail_on_recompile_limit_hit=False):
        yield
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.utils.graph_break_reasons.clear()


@pytest.fixture
def detector():
    return runpy.run_path(str(Path(__file__).parent / "fixtures" / "small_detector.py"))["build"]()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """scikit-image's four photographs, each in a folder that has its ImageNet class's number."""
    from PIL import Image
    from skimage import data

    folder = tmp_path_factory.mktemp("photos")
    for name, label in {"chelsea": 285, "astronaut": 812, "camera": 872, "coffee": 967}.items():
        (folder / str(label)).mkdir()
        Image.fromarray(getattr(data, name)()).save(folder / str(label) / f"{name}.png")
    return folder


@pytest.fixture
def pickle_as_upstream(monkeypatch):
    """Saves a state as YOLOv7's training does: whole modules in half precision, of classes that readers lack."""

    def save(state, path, names):
        with monkeypatch.context() as patch:
            for name in ("models", "models.yolo"):
                patch.setitem(sys.modules, name, ModuleType(name))
            layer = sys.modules["models.yolo"].Model = type("Model", (torch.nn.Module,), {"__module__": "models.yolo"})
            root = layer()
            for key, value in state.items():
                *parents, leaf = key.split(".")
                module = root
                for parent in parents:
                    module = module._modules.setdefault(parent, layer())
                module.register_buffer(leaf, value)
            root.names = names
            torch.save({"model": root.half(), "ema": None, "epoch": -1, "best_fitness": np.array([0.5])}, path)
        return path

    return save


class Command:
    """The command, in this process, on the simulated runs."""

    def __init__(self, fake_runs, capsys):
        self._fake_runs, self._capsys = fake_runs, capsys

    def __call__(self, name, *arguments, status=0):
        reports = [] if name in ("compare", "export") else [f"--reports={self._fake_runs.reports}"]
        assert main([name, *map(str, arguments), f"--results={self._fake_runs.results}", *reports]) == status
        return self._capsys.readouterr()

    def json(self, *arguments, status=0):
        out = self(*arguments, "--json", status=status).out
        return strict_json(out)


@pytest.fixture
def fake_runs(tmp_path):
    return FakeRuns(tmp_path)


@pytest.fixture(scope="module")
def shared_fake_runs(tmp_path_factory):
    return FakeRuns(tmp_path_factory.mktemp("fake_runs"))


@pytest.fixture
def command(fake_runs, capsys):
    return Command(fake_runs, capsys)
