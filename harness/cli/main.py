"""The `torchderby` command: flags to calls, and errors to an exit status."""

import io
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from harness.cli import parsers
from harness.core.errors import BadInput, one_line
from harness.runner.host import disks
from harness.runner.options import schema
from harness.runner.options.option import COMMANDS

_FOLDERS = ("results", "reports", "cache")  # a script may pass these to every command, so --log ignores them


def _run_command(as_json: bool, verb: str, flags: dict[str, Any], words: list[str]) -> int:
    if verb == "bisect":
        from harness.cli import bisecting

        ends = {name: flags.pop(name) for name in ("good", "bad", "pythons")}
        return bisecting.bisect(as_json, schema.given(verb, flags), **ends)
    log = flags.pop("log", None)
    given = schema.given(verb, flags)
    if log is not None:
        for name in given:
            if name not in _FOLDERS:
                other = "a MODEL" if name == "models" else schema.OPTIONS[name].flag
                raise BadInput(f"--log reads only that log, so {other} cannot go with it")
        from harness.cli import logs

        return logs.explain(as_json, log)
    if verb == "explain" and not (given.get("models") or given.get("suite")):
        raise BadInput("explain needs a MODEL, with --backend B for one backend, or --log FILE")
    from harness.cli import commands

    return commands.run_models(as_json, verb, given, ["torchderby", *words])


def _dispatch(words: list[str]) -> int:
    """The commands' modules are imported late, so that --help and a wrong flag are answered at once."""
    parser, by_name = parsers.build()
    if not words or words[0] not in by_name:
        parser.parse_args(words)  # prints the help or the version, or raises
    name = words[0]
    flags = vars(by_name[name].parse_intermixed_args(words[1:]))
    as_json = flags.pop("json")
    if name in COMMANDS:
        return _run_command(as_json, name, flags, words)
    from harness.cli import caches, commands, compare, listing

    functions: dict[str, Callable[..., int]] = {
        "list": listing.list_all,
        "report": commands.report,
        "compare": compare.compare,
        "publish": commands.publish,
        "save": commands.save,
        "cache": caches.manage,
    }
    return functions[name](as_json, **flags)


def main(arguments: Sequence[str] | None = None) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal without × must still show the results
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
        cause = disks.advice(error) if isinstance(error, OSError) else one_line(error)
        print(f"torchderby: could not finish: {cause}", file=sys.stderr)
        return 3
