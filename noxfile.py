"""The project's tasks. They share one environment, since it takes several gigabytes."""

import argparse
import ast
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["ruff", "mypy", "import-linter", "tests"]

ROOT = Path(__file__).parent.resolve()
ENVIRONMENT = ROOT / ".nox" / "env"
LOCK = ROOT / "constraints.txt"
WHEELS = ROOT / "dist"
# The others have sessions of their own.
EVERYDAY = "not browser and not zoo and not detectron2 and not gpu and not stock_image"
UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}
AS_PIP_DOES = ("--index-strategy=unsafe-best-match", "--compile-bytecode")
ON_EACH_BACKEND = (
    "tests/backends/test_compilers.py",
    "tests/backends/test_torchao.py",
    "tests/deploy",
    "tests/cli/test_generate.py",
)
IN_PAIRS = ("--numprocesses=2", "--dist=loadgroup")


def _run(session: nox.Session, module: str, *arguments: str, environment: Path = ENVIRONMENT, **how: Any) -> None:
    # After Ctrl-C, a race needs a moment to store what it has.
    program = str(environment / "bin" / module)
    session.run(program, *arguments, external=True, interrupt_timeout=30, stderr=None, **how)  # or nox merges the two


def _pip_settings(session: nox.Session) -> dict[str, str]:
    """uv does not read pip's configuration, which may name a mirror or a certificate."""
    listing = session.run(str(ENVIRONMENT / "bin" / "pip"), "config", "list", external=True, silent=True, log=False)
    found = {}
    for line in sorted(str(listing).splitlines(), key=lambda line: line.startswith(":env:")):  # the last one counts
        key, _, value = line.partition("=")
        if variable := UV_VARIABLES.get(key.rpartition(".")[2]):
            found[variable] = ("," if variable == "UV_FIND_LINKS" else " ").join(ast.literal_eval(value).split())
    return {name: value for name, value in found.items() if name not in os.environ}


def _install(session: nox.Session, extra: str | None = None) -> None:
    """Install the project at the locked versions, unless that was done since they last changed."""
    stamp = ENVIRONMENT / f"installed-{extra or 'base'}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + LOCK.read_bytes() + bytes(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not (ENVIRONMENT / "bin" / "pip").exists():
        session.run(sys.executable, "-m", "venv", "--clear", str(ENVIRONMENT), external=True)
    _run(session, "python", "-m", "pip", "install", "--quiet", "--constraint", str(LOCK), "uv", stdout=sys.stderr)
    what = ("--editable", f".[{extra}]" if extra else ".", "--constraint", LOCK.name)
    _run(session, "uv", "pip", "install", "--python", str(ENVIRONMENT), *AS_PIP_DOES, *what, env=_pip_settings(session))
    for name in ("base", extra or "base"):
        (ENVIRONMENT / f"installed-{name}").write_text(wanted)


def _install_for_this_machine(session: nox.Session, extra: str | None = None) -> None:
    """TensorRT takes gigabytes, so it comes only where PyTorch can use a GPU."""
    _install(session, extra)
    probe = [ENVIRONMENT / "bin" / "python", "-c", "from harness.backends import needs; exit(bool(needs.gpu('cuda')))"]
    if shutil.which("nvidia-smi") and not subprocess.run(probe, capture_output=True, check=False).returncode:
        _install(session, "tensorrt")


def _take(arguments: list[str], flag: str, default: str | None = None) -> tuple[str, list[str]]:
    """A flag's value, and the other arguments."""
    parser = argparse.ArgumentParser(prog="./nox", add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", default=default)
    found, others = parser.parse_known_args(arguments)
    return found.value, others


def _overlay(session: nox.Session, name: str) -> Path:
    """An environment of ours that lies over the user's, which is given by its Python or its folder."""
    path = Path(session.invoked_from, os.path.expanduser(name))  # noqa: PTH111  # a link must not be resolved
    python = shutil.which(path / "bin" / "python" if path.is_dir() else path) or shutil.which(name)
    if python is None:
        session.error(f"--python {name} is neither a Python that can be run nor an environment's folder")
    folder = ROOT / ".nox" / f"overlay-{hashlib.sha256(os.fsencode(python)).hexdigest()[:8]}"
    session.run(python, str(ROOT / "tools" / "overlay.py"), str(folder), external=True)
    return folder


@nox.session
def bench(session: nox.Session) -> None:
    """Run models, and refresh the site. After --: `--python PATH` for your own environment, and `run`'s arguments."""
    python, arguments = _take(session.posargs, "--python")
    if python is None:
        _install_for_this_machine(session)
    environment = ENVIRONMENT if python is None else _overlay(session, python)
    _run(session, "torchderby", "run", *arguments, environment=environment)
    if not {"-h", "--help"} & set(arguments):
        folders = [f"--{name}={_take(arguments, f'--{name}', name)[0]}" for name in ("results", "reports")]
        _run(session, "torchderby", "publish", *folders, environment=environment, stdout=sys.stderr)


@nox.session
def asv(session: nox.Session) -> None:
    """Turn the stored runs into an asv site: the arguments after -- go to `torchderby publish`."""
    _install(session)
    _run(session, "torchderby", "publish", *session.posargs)
    reports = _take(session.posargs, "--reports", "reports")[0]
    if not Path(reports, "asv", "index.html").expanduser().exists():
        session.error("there is no asv site: it needs git, and a finished run without --quick")
    session.log(f"To see it: python3 -m http.server -b 127.0.0.1 -d {reports}, then http://127.0.0.1:8000/asv/")


@nox.session(name="error-rates")
def error_rates(session: nox.Session) -> None:
    """Count how often the verdicts err. It takes hours on an idle machine, and carries on where it stopped."""
    _install(session)
    _run(session, "python", "-m", "benchmarks.error_rates", *session.posargs)


@nox.session(name="run-cost")
def run_cost(session: nox.Session) -> None:
    """Measure how long runs take, and their memory. It takes an hour on an idle machine, and can be resumed."""
    _install(session, "dev")
    _run(session, "python", "-m", "benchmarks.run_cost", *session.posargs)


def _pytest(session: nox.Session, markers: str, *arguments: str, **how: Any) -> None:
    _install(session, "dev")
    _run(session, "python", "-m", "compileall", "-q", "harness", "suites")  # or each worker may compile them again
    session.env["OMP_WAIT_POLICY"] = "PASSIVE"  # two tests run at a time, and spinning threads would starve the other
    _run(session, "pytest", "-m", f"{EVERYDAY} and {markers}", *arguments, *session.posargs, **how)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the quick tests: the arguments after -- go to pytest."""
    _pytest(session, "not slow", *IN_PAIRS)


@nox.session(name="slow-tests")
def slow_tests(session: nox.Session) -> None:
    """Run the tests that start many processes or compile for long: the arguments after -- go to pytest."""
    codes = [0, 5] if session.posargs else [0]  # a choice of tests may leave one of the two parts empty
    _pytest(session, "timed", success_codes=codes)
    _pytest(session, "slow and not timed", *IN_PAIRS, success_codes=codes)


@nox.session(name="torch-range")
@nox.parametrize("torch", ["torch==2.11.0", "torch"], ids=["oldest", "newest"])
def torch_range(session: nox.Session, torch: str) -> None:
    """Install beside that torch, without the lock, and run the quick tests and those of each backend there."""
    _install(session)
    folder, settings = ROOT / ".nox" / "torch-range", _pip_settings(session)
    _run(session, "uv", "venv", "--clear", "--python", sys.executable, str(folder))
    install = ("uv", "pip", "install", "--quiet", "--python", str(folder), *AS_PIP_DOES)
    version = (str(folder / "bin" / "python"), "-c", "import torch; print(torch.__version__)")
    _run(session, *install, torch, "torchvision", env=settings)
    before = session.run(*version, external=True, silent=True)
    _run(session, *install, "--editable", ".[checks]", env=settings)
    if (after := session.run(*version, external=True, silent=True)) != before:
        session.error(f"installing replaced torch {before} by {after}")
    session.env["OMP_WAIT_POLICY"] = "PASSIVE"
    chosen = [("-m", f"{EVERYDAY} and not slow"), ("-m", f"{EVERYDAY} and slow", *ON_EACH_BACKEND)]
    for arguments in [session.posargs] if session.posargs else chosen:
        _run(session, "pytest", *IN_PAIRS, *arguments, environment=folder)


@nox.session
def gpu(session: nox.Session) -> None:
    """Run the tests that need a GPU and a short suite, and store its run in gpu-runs/."""
    _install_for_this_machine(session, "dev")
    _run(session, "python", str(ROOT / "tools" / "gpu.py"), *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """Put into dist/ what a stock GPU image lacks, for a machine that has no network."""
    for stale in WHEELS.glob("*.whl"):
        stale.unlink()
    pip = (sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--constraint", str(LOCK))
    session.run(
        *pip, "--wheel-dir", str(WHEELS), str(ROOT), "dacite", "platformdirs", "wcwidth", "webencodings", external=True
    )


@nox.session(name="stock-image")
def stock_image(session: nox.Session) -> None:
    """Take the offline route, in an environment with a stock GPU image's versions. It needs no GPU."""
    folder, site = ROOT / ".nox" / "stock-image", ROOT / ".nox" / "stock-image" / "ours"
    if not (folder / "bin" / "pytest").exists():
        _from_conda(session, folder, "python=3.12", "pip")
        _run(session, "pip", "install", "--requirement", str(ROOT / "tools" / "stock-image.txt"), environment=folder)
    wheels(session)
    shutil.rmtree(site, ignore_errors=True)
    offline = ("install", "--no-index", "--no-deps", "--target", str(site), *map(str, WHEELS.glob("*.whl")))
    _run(session, "pip", *offline, environment=folder)
    paths = {"PYTHONPATH": str(site), "PATH": os.pathsep.join([str(site / "bin"), os.environ["PATH"]])}
    _run(session, "python", "-m", "pytest", "tests/zoo/test_stock_image.py", environment=folder, env=paths)


@nox.session
def browser(session: nox.Session) -> None:
    """Test the pages in Chromium (on PATH, or in $CHROMIUM), and leave screenshots in .nox/screenshots."""
    _install(session, "dev")
    _run(session, "pytest", "tests/browser", *session.posargs, env={"SCREENSHOTS": str(ROOT / ".nox" / "screenshots")})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual as a site with search, in .nox/manual. A dead link or anchor fails it."""
    _install(session, "dev")
    source = ROOT / ".nox" / "manual-source"
    shutil.rmtree(source, ignore_errors=True)
    for folder in ("docs", "gpu-runs"):
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE"):
        shutil.copyfile(ROOT / name, source / name)
    _run(session, "zensical", "build", "--clean", "--strict")
    session.log("To see it: python3 -m http.server -b 127.0.0.1 -d .nox/manual, then http://127.0.0.1:8000/")


@nox.session
def zoo(session: nox.Session) -> None:
    """Run whole models of torchvision, timm and Hugging Face. It downloads about 4 GB, and takes an hour."""
    _install(session, "dev")
    _run(session, "pytest", "tests/zoo", "-m", "zoo", *session.posargs)


@nox.session
def prune(session: nox.Session) -> None:
    """Prune MonoDLE with OTO, and time it against the original. The arguments after -- go to `torchderby run`."""
    _install(session)
    folder, example = ROOT / ".nox" / "oto", str(ROOT / "examples" / "prune_monodle.py")
    if not (folder / "only_train_once").exists():
        packages = ("only-train-once==3.0.1", "graphviz")
        _run(session, "python", "-m", "pip", "install", "--no-deps", "--target", str(folder), *packages)
    _run(session, "torchderby", "run", example, "--backend", example, *session.posargs, env={"PYTHONPATH": str(folder)})


def _from_conda(session: nox.Session, folder: Path, *packages: str) -> None:
    if not shutil.which("micromamba"):
        session.error(f"install micromamba, which fetches {folder.name} from conda-forge")
    create = ("create", "--yes", "--quiet", "--channel=conda-forge", "--prefix", str(folder))
    session.run("micromamba", *create, *packages, external=True)


@nox.session
def detectron2(session: nox.Session) -> None:
    """Hold our FCOS to the real detectron2's, then time both. The arguments after -- replace those of that run."""
    folder = ROOT / ".nox" / "detectron2"
    if not (folder / "bin" / "pytest").exists():
        beside = ("python=3.12", "pytorch=2.10=cpu*", "onnxruntime=*=*cpu*", "pip", "pytest", "hypothesis")
        _from_conda(session, folder, "detectron2=0.6=cpu*", *beside)
        _run(
            session,
            "pip",
            "install",
            "--constraint",
            str(LOCK),
            "--no-deps",
            "apache-tvm",
            "apache-tvm-ffi",
            "ml_dtypes",
            environment=folder,
        )
    overlay = _overlay(session, str(folder))
    _run(session, "python", "-m", "pytest", "tests/zoo/test_detectron2.py", environment=overlay)
    race = ["detectron2:COCO-Detection/fcos_R_50_FPN_1x.py", "fcos", "--weights=synthetic", "--size=800x1199"]
    _run(session, "torchderby", "run", *(session.posargs or race), environment=overlay)


@nox.session
def actionlint(session: nox.Session) -> None:
    """Check the workflows. Without actionlint on PATH, micromamba fetches it from conda-forge."""
    folder = ROOT / ".nox" / "actionlint"
    session.env["PATH"] = path = os.pathsep.join([os.environ["PATH"], str(folder / "bin")])
    if not shutil.which("actionlint", path=path):
        _from_conda(session, folder, "actionlint", "shellcheck")
    workflows = map(str, (ROOT / ".github" / "workflows").glob("*.yml"))
    session.run(shutil.which("actionlint", path=path), *workflows, external=True)


@nox.session
def ruff(session: nox.Session) -> None:
    """Lint all code, and check its format."""
    _install(session, "dev")
    _run(session, "ruff", "check")
    _run(session, "ruff", "format", "--check")


@nox.session
def mypy(session: nox.Session) -> None:
    """Check the source's types, strictly."""
    _install(session, "dev")
    _run(session, "mypy")


@nox.session(name="import-linter")
def import_linter(session: nox.Session) -> None:
    """Check that imports point only down the layers."""
    _install(session, "dev")
    _run(session, "lint-imports")


@nox.session
def lock(session: nox.Session) -> None:
    """Write the versions in the environment to constraints.txt."""
    python = str(ENVIRONMENT / "bin" / "python")
    frozen = session.run(python, "-m", "pip", "freeze", "--exclude-editable", external=True, silent=True, stderr=None)
    LOCK.write_text(f"# The versions that CI uses. './nox -s lock' writes this file.\n{frozen}")
