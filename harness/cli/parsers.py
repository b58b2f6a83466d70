"""Each command's arguments and its --help. docs/reference/commands.md is generated from these."""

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
_RUN = "a run's id, its folder, or latest"


class Command(NamedTuple):
    """`examples` has the arguments of each, with what it does."""

    summary: str
    operands: str
    examples: dict[str, str]


HELP = {
    "run": Command(
        "verify and time models on each backend, and name the fastest correct one",
        "[MODEL ...]",
        {
            "my_model.py": "your own model, on the default backends",
            "timm:resnet18 --backend onnxruntime --backend inductor": "a library's model, on two backends",
            "resnet50 --batch 1,4,16 --precision fp32,bf16": "every combination of these values",
            "hf:ID --data texts.txt --dim length=16,256 --dynamic": "one build for texts of up to 256 tokens",
            "my_model.py --batch 1,4,16 --max-latency 20ms": "the most throughput within a latency",
            "hf:ID --task generate --new-tokens 32": "greedy generation, verified at every token",
            "my_model.py --backend onnxruntime==1.24.1 --backend onnxruntime": "an older release against yours",
            "--resume latest": "finish a run that was interrupted",
        },
    ),
    "check": Command(
        "verify without timing; exits 1 if a backend fails, is wrong or cannot be verified",
        "[MODEL ...]",
        {
            "my_model.py --backend onnxruntime": "does it export, and give the right answers?",
            "my_model.py --backend model.onnx": "does the file that you ship still match the model?",
            "yolov7 --backend tensorrt:build": "will TensorRT build it? No GPU is needed",
        },
    ),
    "explain": Command(
        "find the layer that makes a backend fail, be wrong or be slow; or find the causes in a log",
        "(MODEL ... | --log FILE)",
        {
            "my_model.py --backend tvm": "the layer, the cause, a fix, and a script that reproduces it",
            "--log build.log": "the known causes in any tool's log",
        },
    ),
    "calibrate": Command(
        "time a backend against itself, to find the smallest change that this machine can detect",
        "[MODEL]",
        {"my_model.py --backend onnxruntime --slowdown 2%": "would a 2% slowdown of this case be noticed?"},
    ),
    "bisect": Command(
        "find the version of a compiler at which a case became wrong, failed or slower; exits 1 if the ends are alike",
        "MODEL --backend B (--good VERSION --bad VERSION | --python PYTHON ...)",
        {
            "my_model.py --backend onnxruntime --good 1.24.1 --bad 1.32.0": "which release broke it, or slowed it?",
            "my_model.py --backend inductor --good 2.14.1 --bad 2.11.0": "which release of torch fixed it?",
            "my_model.py --backend inductor --python mon --python tue --python wed": "which of these environments?",
        },
    ),
    "list": Command(
        "list the suites, the models, and each backend's version or why it cannot run here",
        "",
        {"--device cpu": "what can run on the CPU"},
    ),
    "report": Command(
        "show a stored run again and write its HTML page; or set several runs side by side",
        "[RUN ...]",
        {
            "--figures png,pdf": "the latest run, with figures for slides and papers",
            "results/RUN1 results/RUN2": "two runs, as from two machines",
        },
    ),
    "compare": Command(
        "find what changed between two runs; exits 1 if a case is wrong, failed or slower, and 3 if it cannot tell",
        "(OLD NEW | --since RUN [NEW])",
        {
            "previous latest": "did the last run break or slow down anything?",
            "previous latest --markdown": "the same, for a pull request",
        },
    ),
    "publish": Command(
        "write a static site of all stored runs, with the history of each case",
        "",
        {"--reports site": "then open site/index.html, or put the folder on a web server"},
    ),
    "save": Command(
        "copy a verified build into a folder, with a script that runs it without torchderby",
        "RUN MODEL BACKEND DIR",
        {"latest my_model onnxruntime deploy": "then: python deploy/run.py"},
    ),
    "cache": Command(
        "show or prune the cache of exports, reference outputs, builds and environments",
        "[ACTION]",
        {"prune --cache-limit 5GB": "remove the entries that were used longest ago"},
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see '{self.prog} --help'")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the lines of the examples, and wraps the description."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        kind = argparse.RawDescriptionHelpFormatter if "\n" in text else argparse.HelpFormatter
        return kind._fill_text(self, text, width, indent)  # noqa: SLF001


def _add_option(add: Callable[..., Any], option: Option) -> None:
    """Its value is None if the flag is absent, so that a default is not mistaken for what the user gave."""
    settings: dict[str, Any] = {"metavar": option.placeholder}
    if option.accepts is bool:
        settings = {"action": "store_true"}
    elif option.repeats:
        settings["action"] = "append"
    elif option.accepts in (int, float) and not option.axis:
        settings["type"] = option.accepts
    add(option.flag, dest=option.name, help=option.description.replace("%", "%%"), **settings)


def _add_folder(parser: argparse.ArgumentParser, name: str) -> None:
    """--results or --reports, with its default, for a command that reads stored runs."""
    _add_option(parser.add_argument, schema.OPTIONS[name])
    parser.set_defaults(**{name: schema.OPTIONS[name].default})


def _run_flags(parser: argparse.ArgumentParser, kind: str) -> None:
    model = _MODEL if kind in ("explain", "bisect") else f"{_MODEL} (default: proxylessnas)"
    parser.add_argument("models", nargs="?" if kind in ("calibrate", "bisect") else "*", metavar="MODEL", help=model)
    if kind == "explain":
        log = "explain any tool's log in place of a model; - reads standard input"
        parser.add_argument("--log", metavar="FILE", help=log)
    if kind == "bisect":
        parser.add_argument("--good", metavar="VERSION", help="a release in which the case is right, or fast")
        parser.add_argument("--bad", metavar="VERSION", help="one in which it is not; an older one, to find a fix")
        pythons = "in place of releases, a Python or an environment's folder; repeat it, from the good end to the bad"
        parser.add_argument("--python", dest="pythons", action="append", metavar="PYTHON", help=pythons)
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for option in schema.taken_by(kind).values():
        _add_option(groups[option.group].add_argument, option)


def _report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"{_RUN} (the default)")
    figures = "also write the speed-ups, calls, sweep and history as figures in these formats: png, pdf, svg"
    parser.add_argument("--figures", metavar="FORMAT,...", help=figures)


def _compare_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    runs = f"OLD and NEW, each {_RUN}. OLD may be previous: for each case, the last run before NEW that timed it"
    add("runs", nargs="*", metavar="RUN", help=runs)
    add("--since", metavar="RUN", help="compare with this run, and name the first later run that has each change")
    add("--threshold", default="5%", metavar="SHARE", help="let slowdowns up to this size pass (default: 5%%)")
    add("--expected", metavar="FILE", help="let the known failures in this TOML file pass")
    add("--statuses-only", action="store_true", help="ignore times, so that the hardware or its load may differ")
    add("--reports", metavar="DIR", help="also write the comparison as a page in this folder")
    add("--markdown", action="store_true", help="print Markdown, for a pull request")


def _save_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=_RUN)
    add("model", metavar="MODEL", help="the model's name, as the run's output gives it")
    add("backend", metavar="BACKEND", help="the backend, as it was given to the run")
    add("folder", metavar="DIR", help="the folder to write, which must be new or empty")
    force = "save even a build that is from --quick, has synthetic weights, or is wrong at another of its shapes"
    add("--force", action="store_true", help=force)
    _add_option(add, schema.OPTIONS["cache"])


def _cache_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    actions = "show (the default); prune: remove the longest unused, down to the limit; clear: remove all"
    add("action", nargs="?", default="show", choices=("show", "prune", "clear"), metavar="ACTION", help=actions)
    _add_option(add, schema.OPTIONS["cache"])
    _add_option(add, schema.OPTIONS["cache_limit"])


def _examples(lines: dict[str, str]) -> str:
    blocks = (f"  # {meaning}\n  torchderby {arguments}" for arguments, meaning in lines.items())
    return "examples:\n" + "\n".join(blocks)


def build() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    """The program's parser, and each command's."""
    parser = _Parser(
        prog="torchderby",
        description="Find which compiler runs a PyTorch model fastest and gives the right answers.",
        epilog=_examples({"run my_model.py": "verify and time your model", "run --help": "the options of a command"}),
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
    for kind in COMMANDS:
        _run_flags(parsers[kind], kind)
    _add_option(parsers["list"].add_argument, schema.OPTIONS["device"])
    _report_flags(parsers["report"])
    _compare_flags(parsers["compare"])
    _save_flags(parsers["save"])
    _cache_flags(parsers["cache"])
    for name, command in parsers.items():
        if name in ("report", "publish", "compare", "save"):
            _add_folder(command, "results")
        if name in ("report", "publish"):
            _add_folder(command, "reports")
        if name in ("report", "publish", "compare"):
            private = "let the pages show what your own code printed or raised, your pictures and your file names"
            command.add_argument("--include-private", action="store_true", help=private)
        command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
    return parser, parsers
