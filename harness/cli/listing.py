"""The command `torchderby list`, which prints the suites, the models and the backends."""

import json
from contextlib import suppress
from typing import Any

from harness.backends import registry
from harness.cli.display import print_json
from harness.core import digest
from harness.core.paths import ROOT
from harness.results import files
from harness.runner.host import surroundings
from harness.runner.options import run_options, values
from harness.runner.options.backend_spec import BackendSpec
from suites import catalog

_FILE = "backends.json"
_OTHER_MODELS = {
    "FILE.py[:FUNCTION]": "a script whose build() returns (module, example_inputs)",
    "FILE.pt2, FILE.onnx": "a model that is already exported",
    "FILE.pt": "a TorchScript file",
    "torchvision:NAME": "such as torchvision:resnet18",
    "timm:NAME": "such as timm:resnet50.a1_in1k",
    "hf:ID": "such as hf:facebook/detr-resnet-50",
    "detectron2:CONFIG": "such as detectron2:COCO-Detection/retinanet_R_50_FPN_1x.yaml",
}


def _ask_worker(device: str | None, gpu_index: int | None) -> dict[str, Any]:
    """Have a worker import every compiler. Return the device, and the facts of each backend there."""
    from harness.runner.planning import capabilities
    from harness.runner.processes.workers import WorkerPool

    with WorkerPool(threads=1, gpu_index=gpu_index) as pool:
        support = capabilities.describe_machine(pool, [BackendSpec.plain(name) for name in registry.names()], device)
    backends = [
        {"name": name, "available": not facts.unavailable, "version": facts.version, "reason": facts.unavailable}
        for name, facts in support.backends.items()
    ]
    return {"device": support.device, "backends": backends}


def _support(device: str | None, gpu_index: int | None) -> dict[str, Any]:
    """Return the worker's answer, which is kept in the cache's folder until anything on the machine changes."""
    if not all(map(registry.is_built_in, registry.names())):  # A plug-in's answer may depend on anything.
        return _ask_worker(device, gpu_index)
    file = run_options.cache_folder(None) / _FILE
    key = digest.of(device, gpu_index, surroundings.digest_of(), digest.of_sources([ROOT / "harness" / "backends"]))
    with suppress(OSError, ValueError, KeyError):
        return dict(json.loads(file.read_bytes())[key])
    support = _ask_worker(device, gpu_index)
    with suppress(OSError):
        files.write_atomically(file, json.dumps({key: support}))
    return support


def list_all(as_json: bool, device: str | None) -> int:
    """Print the suites and the models, and each backend's version or the reason that it is unavailable."""
    support = _support(*values.device(device))
    models = [
        {"name": name, "size": "{}x{}".format(*entry.size), "summary": entry.summary}
        for name, entry in catalog.MODELS.items()
    ]
    if as_json:
        print_json(suites=catalog.SUITES, models=models, **support)
        return 0
    sections = {
        "Suites": {name: ", ".join(members) for name, members in catalog.SUITES.items()},
        "Models": {model["name"]: f"{model['size']:<9} {model['summary']}" for model in models},
        "Other models": _OTHER_MODELS,
        f"Backends on {support['device']}": {
            facts["name"]: facts["version"] or f"unavailable: {facts['reason']}" for facts in support["backends"]
        },
    }
    blocks = (
        "\n".join([title, *(f"  {name:<24} {text}" for name, text in lines.items())])
        for title, lines in sections.items()
    )
    print("\n\n".join(blocks))
    return 0
