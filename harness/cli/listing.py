"""The command `torchderby list`, which prints the suites, the models and the backends."""

from harness.backends import registry
from harness.cli.display import print_json
from harness.runner.options import values
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.planning import capabilities
from harness.runner.processes.workers import WorkerPool
from suites import catalog

_OTHER_MODELS = {
    "FILE.py[:FUNCTION]": "a script whose build() returns (module, example_inputs)",
    "FILE.pt2, FILE.onnx": "a model that is already exported",
    "FILE.pt": "a TorchScript file",
    "torchvision:NAME": "such as torchvision:resnet18",
    "timm:NAME": "such as timm:resnet50.a1_in1k",
    "hf:ID": "such as hf:facebook/detr-resnet-50",
    "detectron2:CONFIG": "such as detectron2:COCO-Detection/retinanet_R_50_FPN_1x.yaml",
}


def list_all(as_json: bool, device: str | None) -> int:
    """Print the suites and the models, and each backend's version or the reason that it is unavailable."""
    device, gpu_index = values.device(device)
    with WorkerPool(threads=1, gpu_index=gpu_index) as pool:
        support = capabilities.describe_machine(pool, [BackendSpec.plain(name) for name in registry.names()], device)
    models = [
        {"name": name, "size": "{}x{}".format(*entry.size), "summary": entry.summary}
        for name, entry in catalog.MODELS.items()
    ]
    backends = [
        {"name": name, "available": not facts.unavailable, "version": facts.version, "reason": facts.unavailable}
        for name, facts in support.backends.items()
    ]
    if as_json:
        print_json(suites=catalog.SUITES, models=models, device=support.device, backends=backends)
        return 0
    sections = {
        "Suites": {name: ", ".join(members) for name, members in catalog.SUITES.items()},
        "Models": {model["name"]: f"{model['size']:<9} {model['summary']}" for model in models},
        "Other models": _OTHER_MODELS,
        f"Backends on {support.device}": {
            name: facts.version or f"unavailable: {facts.unavailable}" for name, facts in support.backends.items()
        },
    }
    blocks = (
        "\n".join([title, *(f"  {name:<24} {text}" for name, text in lines.items())])
        for title, lines in sections.items()
    )
    print("\n\n".join(blocks))
    return 0
