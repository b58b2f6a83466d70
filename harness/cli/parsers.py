"""Define each command's arguments and its --help text. docs/reference/commands.md is generated from these parsers."""

import argparse
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple, NoReturn

from harness.core.errors import BadInput
from harness.runner.options import schema
from harness.runner.options.option import COMMANDS, GROUPS, Option

_MODEL = (
    "the model: FILE.py[:FUNCTION], FILE.pt2, FILE.onnx, a TorchScript file, torchvision:NAME, timm:NAME, hf:ID, "
    "detectron2:CONFIG, or a built-in name from 'torchderby list'"
)
_RUN = "a run's id, its folder, or 'latest'"


class Command(NamedTuple):
    """The text of a command's --help, apart from its flags."""

    summary: str
    operands: str  # the usage line between the command's name and "[options]"
    examples: dict[str, str]  # from the arguments of each example to the comment above it


HELP = {
    "run": Command(
        "verify and time models on each backend, and name the fastest correct one",
        "[MODEL ...]",
        {
            "my_model.py": "run your own model on the default backends",
            "timm:resnet18 --backend onnxruntime --backend inductor": "run a model from timm on two backends",
            "resnet50 --batch 1,4,16 --precision fp32,bf16": "run every combination of these values",
            "hf:ID --data texts.txt --dim length=16,256 --dynamic": "use one build for texts of up to 256 tokens",
            "my_model.py --batch 1,4,16 --max-latency 20ms": "find the highest throughput within a latency limit",
            "hf:ID --task generate --new-tokens 32": "time greedy generation, and verify every token",
            "my_model.py --backend onnxruntime==1.24.1 --backend onnxruntime": "compare an older release with yours",
            "--resume latest": "finish a run that was interrupted",
        },
    ),
    "check": Command(
        "verify models without timing them; exits 1 if a backend fails, is wrong or cannot be verified",
        "[MODEL ...]",
        {
            "my_model.py --backend onnxruntime": "does the model export, and give the right answers?",
            "my_model.py --backend model.onnx": "does the file that you ship still match the model?",
            "yolov7 --backend tensorrt:build": "will TensorRT build the model? No GPU is needed",
        },
    ),
    "explain": Command(
        "find the layer on which a backend fails, is wrong or is slow, or find the causes of the errors in a log",
        "(MODEL ... | --log FILE)",
        {
            "my_model.py --backend tvm": "find the layer, the cause and a fix, and write a script that shows the fault",
            "--log build.log": "look for known errors in any tool's log",
        },
    ),
    "tune": Command(
        "search backends, precisions and the layers that stay in fp32 for the fastest build that is right",
        "MODEL --data PATH",
        {
            "hf:ID --data texts.txt": "search everything that this machine has, for up to ten minutes",
            "my_model.py --images photos --backend onnxruntime --precision int8": "find an int8 build that is right",
            "--resume latest": "finish a search that was interrupted",
        },
    ),
    "calibrate": Command(
        "time a backend against itself, to find the smallest change that this machine can detect",
        "[MODEL]",
        {"my_model.py --backend onnxruntime --slowdown 2%": "would a 2% slowdown of this case be noticed?"},
    ),
    "bisect": Command(
        "find the version of a compiler at which a model began to fail, be wrong or be slower; "
        "exits 1 if no such change is found",
        "MODEL --backend B (--good VERSION --bad VERSION | --python PYTHON ...)",
        {
            "my_model.py --backend onnxruntime --good 1.24.1 --bad 1.32.0": "which release broke or slowed the model?",
            "my_model.py --backend inductor --good 2.14.1 --bad 2.11.0": "which release of torch fixed the model?",
            "my_model.py --backend inductor --python mon --python tue --python wed": "which is the first bad Python?",
        },
    ),
    "list": Command(
        "list the suites, the models, and each backend's version or why it cannot run here",
        "",
        {"--device cpu": "show which backends can run on the CPU"},
    ),
    "report": Command(
        "show a stored run again and write its HTML page, or show several runs side by side",
        "[RUN ...]",
        {
            "--figures png,pdf": "show the latest run, and write figures for slides and papers",
            "results/RUN1 results/RUN2": "show two runs side by side, such as runs from two machines",
        },
    ),
    "compare": Command(
        "find what changed between two runs; exits 1 if a case is wrong, failed or slower, and 3 if it cannot tell",
        "(OLD NEW | --since RUN [NEW])",
        {
            "previous latest": "did the last run break or slow down anything?",
            "previous latest --markdown": "print the same comparison as Markdown, for a pull request",
        },
    ),
    "publish": Command(
        "write a static site of all stored runs, with the history of each case",
        "",
        {"--reports site": "write the site; then open site/index.html, or put the folder on a web server"},
    ),
    "export": Command(
        "copy the stored runs without your private text, so that others may have them",
        "DIR",
        {"shared": "copy each run that the folder shared does not have yet"},
    ),
    "save": Command(
        "copy a verified build into a folder, with a script that runs it without torchderby",
        "RUN MODEL BACKEND DIR",
        {"latest my_model onnxruntime deploy": "save the build; then try it with: python deploy/run.py"},
    ),
    "cache": Command(
        "show or prune the cache of exports, reference outputs, builds and environments",
        "[ACTION]",
        {"prune --cache-limit 5GB": "remove the least recently used entries until the cache fits in 5 GB"},
    ),
}


class _Parser(argparse.ArgumentParser):
    """A parser that raises `BadInput` for a wrong argument, instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see '{self.prog} --help'")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """A help formatter that wraps the description but keeps the line breaks of the examples."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        formatter = argparse.RawDescriptionHelpFormatter if "\n" in text else argparse.HelpFormatter
        return formatter._fill_text(self, text, width, indent)  # noqa: SLF001


def _add_option(add: Callable[..., Any], option: Option) -> None:
    """Add an option's flag by calling `add`, which is the `add_argument` method of a parser or a group.

    The parser does not get the option's default. An absent flag is therefore None, or False for a switch, and later
    code can tell which options the user gave.
    """
    settings: dict[str, Any] = {"metavar": option.placeholder}
    if option.accepts is bool:
        settings = {"action": "store_true"}
    elif option.repeats:
        settings["action"] = "append"
    elif option.accepts in (int, float) and not option.axis:
        settings["type"] = option.accepts
    add(option.flag, dest=option.name, help=option.description.replace("%", "%%"), **settings)


def _add_folder(parser: argparse.ArgumentParser, name: str) -> None:
    """Add --results or --reports, with its default, to a command that reads stored runs."""
    _add_option(parser.add_argument, schema.OPTIONS[name])
    parser.set_defaults(**{name: schema.OPTIONS[name].default})


def _run_flags(parser: argparse.ArgumentParser, verb: str) -> None:
    """Add the arguments of a command that runs models, including the shared options that the command takes."""
    model_help = _MODEL if verb in ("explain", "tune", "bisect") else f"{_MODEL} (default: proxylessnas)"
    parser.add_argument(
        "models", nargs="?" if verb in ("calibrate", "bisect") else "*", metavar="MODEL", help=model_help
    )
    if verb == "explain":
        log_help = "explain the errors in any tool's log instead of running a model; '-' reads standard input"
        parser.add_argument("--log", metavar="FILE", help=log_help)
    if verb == "bisect":
        parser.add_argument("--good", metavar="VERSION", help="a release with which the model is correct, or fast")
        bad_help = "a release with which the model fails, is wrong or is slow; to find a fix, make it older than --good"
        parser.add_argument("--bad", metavar="VERSION", help=bad_help)
        python_help = (
            "a Python interpreter or an environment's folder to try instead of releases; "
            "repeat the flag for each environment, in order from good to bad"
        )
        parser.add_argument("--python", dest="pythons", action="append", metavar="PYTHON", help=python_help)
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for option in schema.taken_by(verb).values():
        _add_option(groups[option.group].add_argument, option)


def _report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"{_RUN} (the default)")
    figures_help = (
        "also write figures of the speed-ups, calls, sweep and history, in any of the formats png, pdf and svg"
    )
    parser.add_argument("--figures", metavar="FORMAT,...", help=figures_help)


def _rule_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threshold", default="5%", metavar="SHARE", help="accept slowdowns up to this size (default: 5%%)")
    add("--expected", metavar="FILE", help="accept the known failures and the new times that this TOML file lists")


def _compare_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    runs_help = (
        f"the runs OLD and NEW, each given as {_RUN}. OLD may also be 'previous', "
        "which compares each case with its last good time before NEW"
    )
    add("runs", nargs="*", metavar="RUN", help=runs_help)
    add("--since", metavar="RUN", help="compare with this run, and name the first later run that has each change")
    _rule_flags(parser)
    add("--statuses-only", action="store_true", help="ignore times, so that the hardware or its load may differ")
    add("--reports", metavar="DIR", help="also write the comparison as a page in this folder")
    add("--markdown", action="store_true", help="print Markdown, for a pull request")


def _save_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=_RUN)
    add("model", metavar="MODEL", help="the model's name, as shown in the run's output")
    add("backend", metavar="BACKEND", help="the backend, as it was given to the run")
    add("folder", metavar="DIR", help="the folder to write, which must be new or empty")
    force_help = "save a build even if it is from a --quick run, has synthetic weights, or is wrong at another shape"
    add("--force", action="store_true", help=force_help)
    _add_option(add, schema.OPTIONS["cache"])


def _cache_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    action_help = (
        "'show' lists the entries (the default), 'prune' removes the least recently used entries until the cache "
        "fits its limit, and 'clear' removes all entries"
    )
    add("action", nargs="?", default="show", choices=("show", "prune", "clear"), metavar="ACTION", help=action_help)
    _add_option(add, schema.OPTIONS["cache"])
    _add_option(add, schema.OPTIONS["cache_limit"])


def _examples(lines: dict[str, str]) -> str:
    """Format the examples that end a --help text. `lines` maps the arguments of each example to its comment."""
    blocks = (f"  # {meaning}\n  torchderby {arguments}" for arguments, meaning in lines.items())
    return "examples:\n" + "\n".join(blocks)


def build() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    """Return the top-level parser, and a dict from each command's name to that command's parser."""
    parser = _Parser(
        prog="torchderby",
        description="Find which compiler runs a PyTorch model fastest and gives the right answers.",
        epilog=_examples({"run my_model.py": "verify and time your model", "run --help": "list a command's options"}),
        formatter_class=_Formatter,
    )
    parser.add_argument("--version", action="version", version=f"torchderby {metadata.version('torchderby')}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    parsers = {
        name: commands.add_parser(
            name,
            help=command.summary,
            usage=" ".join(filter(None, ["%(prog)s", command.operands, "[options]"])),
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=_examples({f"{name} {arguments}": meaning for arguments, meaning in command.examples.items()}),
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        for name, command in HELP.items()
    }
    for verb in COMMANDS:
        _run_flags(parsers[verb], verb)
    _add_option(parsers["list"].add_argument, schema.OPTIONS["device"])
    _report_flags(parsers["report"])
    _compare_flags(parsers["compare"])
    _rule_flags(parsers["publish"])
    parsers["export"].add_argument(
        "folder", metavar="DIR", help="the folder to copy the runs into, which can then serve as --results"
    )
    _save_flags(parsers["save"])
    _cache_flags(parsers["cache"])
    for name, command in parsers.items():
        if name in ("report", "publish", "compare", "export", "save"):
            _add_folder(command, "results")
        if name in ("report", "publish"):
            _add_folder(command, "reports")
        if name in ("report", "publish", "compare"):
            private_help = (
                "let the pages and the Markdown show your images, your file names, "
                "and what your own code printed or raised"
            )
            command.add_argument("--include-private", action="store_true", help=private_help)
        command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
    return parser, parsers
