"""The project's tasks. They share one environment, since it takes several gigabytes."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["ruff", "mypy", "import-linter", "tests"]

ROOT = Path(__file__).parent.resolve()
ENVIRONMENT = ROOT / ".nox" / "env"
LOCK = ROOT / "constraints.txt"


def _run(session: nox.Session, module: str, *arguments: str) -> None:
    # After Ctrl-C, a race needs a moment to store what it has.
    session.run(str(ENVIRONMENT / "bin" / module), *arguments, external=True, interrupt_timeout=30)


def _install(session: nox.Session, extra: str | None = None) -> None:
    """Install the project at the locked versions, unless that was done since they last changed."""
    stamp = ENVIRONMENT / f"installed-{extra or 'base'}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + LOCK.read_bytes() + bytes(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not (ENVIRONMENT / "bin" / "pip").exists():
        session.run(sys.executable, "-m", "venv", "--clear", str(ENVIRONMENT), external=True)
    install = ["-m", "pip", "install", "--constraint", str(LOCK), "--editable", f".[{extra}]" if extra else "."]
    session.run(str(ENVIRONMENT / "bin" / "python"), *install, external=True, stdout=sys.stderr)
    for name in ("base", extra or "base"):
        (ENVIRONMENT / f"installed-{name}").write_text(wanted)


def _has_nvidia_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout


@nox.session
def bench(session: nox.Session) -> None:
    """Race models: the arguments after -- go to `torchderby run`."""
    _install(session, "tensorrt" if _has_nvidia_gpu() else None)
    _run(session, "torchderby", "run", *session.posargs)


@nox.session(name="error-rates")
def error_rates(session: nox.Session) -> None:
    """Count how often the verdicts err. It takes hours on an idle machine, and carries on where it stopped."""
    _install(session)
    _run(session, "python", "-m", "benchmarks.error_rates", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests: the arguments after -- go to pytest."""
    _install(session, "dev")
    session.env["OMP_WAIT_POLICY"] = "PASSIVE"  # two tests run at a time, and spinning threads would starve the other
    _run(session, "pytest", "--numprocesses=2", "--dist=loadfile", *session.posargs)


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
    """Check that imports point only down the rooms."""
    _install(session, "dev")
    _run(session, "lint-imports")


@nox.session
def lock(session: nox.Session) -> None:
    """Write the versions in the environment to constraints.txt."""
    python = str(ENVIRONMENT / "bin" / "python")
    frozen = session.run(python, "-m", "pip", "freeze", "--exclude-editable", external=True, silent=True, stderr=None)
    LOCK.write_text(f"# The versions that CI uses. './nox -s lock' writes this file.\n{frozen}")
