"""The `torchderby` command: flags to calls, and errors to an exit status."""

import argparse
import io
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from harness.core.errors import BadInput, one_line
from harness.runner.plan import DEFAULT_TIMEOUT_S


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see '{self.prog} --help'")


def _race_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="a built-in name, or FILE.py[:FUNCTION] (default: proxylessnas)")
    add("--suite", help="detection, classification or all")
    add(
        "--backend",
        dest="backends",
        action="append",
        default=[],
        metavar="B",
        help="a name or FILE.py; repeat it for more (default: eager, inductor, onnxruntime, tensorrt and tvm)",
    )
    add("--threads", type=int, metavar="N", help="for every backend (default: the CPUs that this process may use)")
    add("--precision", default="fp32", help="only fp32, with TF32 off")
    add("--batch", type=int, metavar="N", help="pictures per call, for built-in models (default: 1)")
    add("--size", metavar="HxW", help="picture size, for built-in models (default: each model's own)")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT_S, metavar="SECONDS", help="per stage (default: %(default)g)")
    add("--quick", action="store_true", help="small pictures, few rounds, and no verdicts")
    add("--cache", metavar="DIR", help="for exports, references and builds (default: torchderby in the user's cache)")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    parser = _Parser(prog="torchderby", description="Which compiler is fastest and right for a PyTorch model?")
    parser.add_argument("--version", action="version", version=f"torchderby {metadata.version('torchderby')}")
    commands = parser.add_subparsers(dest="command", required=True)
    jobs = {
        "run": "build, verify, time, store and report",
        "check": "build and verify only; exits 1 on a finding",
        "list": "suites, models, and each backend's version or why it cannot run here",
        "report": "write the HTML page of stored runs",
    }
    parsers = {
        name: commands.add_parser(name, help=job, description=job, allow_abbrev=False) for name, job in jobs.items()
    }
    _race_flags(parsers["run"])
    _race_flags(parsers["check"])
    parsers["report"].add_argument("runs", nargs="*", metavar="RUN", help="an id, a folder, or latest (the default)")
    for name, command in parsers.items():
        if name != "report":
            command.add_argument("--device", help="cpu or cuda (default: cuda where there is a GPU)")
        if name != "list":
            command.add_argument("--results", default="results", metavar="DIR", help="stored runs (default: results)")
            command.add_argument("--reports", default="reports", metavar="DIR", help="pages (default: reports)")
        command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
    return parser, parsers


def _dispatch(arguments: list[str]) -> int:
    parser, parsers = _parsers()
    if not arguments or arguments[0] not in parsers:
        parser.parse_args(arguments)  # prints the help or the version, or raises
    name = arguments[0]
    options = vars(parsers[name].parse_intermixed_args(arguments[1:]))
    as_json = options.pop("json")
    from harness.cli import commands

    if name == "list":
        return commands.catalogue(as_json, **options)
    if name == "report":
        return commands.report(as_json, **options)
    return commands.race(as_json, ["torchderby", *arguments], timed=name == "run", **options)


def main(arguments: Sequence[str] | None = None) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal without × must not lose the standings
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BadInput as error:
        print(f"torchderby: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("torchderby: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if not isinstance(error, OSError | RuntimeError):  # a fault of ours, not of the machine
            traceback.print_exc()
        print(f"torchderby: could not finish: {one_line(error)}", file=sys.stderr)
        return 3
