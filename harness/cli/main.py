"""The entry point of `torchderby`, which calls a command's function and turns exceptions into exit statuses."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from harness.cli import parsers
from harness.core.errors import BadInput, one_line
from harness.runner.host import disks
from harness.runner.options import schema
from harness.runner.options.option import COMMANDS

# A script may pass these options to every command, so `explain --log` ignores them instead of refusing them.
_FOLDER_OPTIONS = ("results", "reports", "cache")
# The module and the function of each command that makes no run.
_FUNCTIONS = {
    "list": ("listing", "list_all"),
    "report": ("commands", "report"),
    "compare": ("compare", "compare"),
    "publish": ("commands", "publish"),
    "export": ("commands", "export"),
    "save": ("commands", "save"),
    "cache": ("caches", "manage"),
}


def _run_command(as_json: bool, verb: str, flags: dict[str, Any], words: list[str]) -> int:
    """Call a command that takes the shared options, and return its exit status. `words` is the command line."""
    if verb == "bisect":
        from harness.cli import bisecting

        ends = {name: flags.pop(name) for name in ("good", "bad", "pythons")}
        return bisecting.bisect(as_json, schema.supplied(verb, flags), **ends)
    log = flags.pop("log", None)
    arguments = schema.supplied(verb, flags)
    if log is not None:
        for name in arguments:
            if name not in _FOLDER_OPTIONS:
                extra_argument = "a MODEL" if name == "models" else schema.OPTIONS[name].flag
                raise BadInput(f"--log reads only that log, so {extra_argument} cannot go with it")
        from harness.cli import logs

        return logs.explain(as_json, log)
    if verb == "explain" and not (arguments.get("models") or arguments.get("suite")):
        raise BadInput("explain needs a MODEL, with --backend B for one backend, or --log FILE")
    from harness.cli import commands

    return commands.run_models(as_json, verb, arguments, ["torchderby", *words])


def _dispatch(words: list[str]) -> int:
    """Parse the command line, call the command's function, and return its exit status.

    The commands' modules are imported only after parsing, so that --help and a wrong flag are answered at once.
    """
    parser, command_parsers = parsers.build()
    if not words or words[0] not in command_parsers:
        parser.parse_args(words)  # prints the help or the version, or raises `BadInput`
    name = words[0]
    flags = vars(command_parsers[name].parse_intermixed_args(words[1:]))
    as_json = flags.pop("json")
    if name in COMMANDS:
        return _run_command(as_json, name, flags, words)
    module, function = _FUNCTIONS[name]
    return int(getattr(import_module(f"harness.cli.{module}"), function)(as_json, **flags))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `torchderby` command, and return its exit status. `arguments` defaults to the command line."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # so that results still print in an encoding that lacks "×"
    try:
        status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader of our output has stopped, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again as it exits.
        return 128 + signal.SIGPIPE
    except BadInput as error:
        print(f"torchderby: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("torchderby: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if not isinstance(error, OSError | RuntimeError):  # any other exception is a bug in torchderby
            traceback.print_exc()
        cause = disks.advice(error) if isinstance(error, OSError) else one_line(error)
        print(f"torchderby: could not finish: {cause}", file=sys.stderr)
        return 3
