"""Parse a MODEL argument into a `ModelSpec`, without running any of the model's code."""

import os
import re
import symtable
import zipfile
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from harness.core.errors import BadInput, unknown
from harness.core.model_spec import SYNTHETIC, ModelSpec
from harness.core.paths import path_from
from harness.data import tables
from suites import catalog

# The options that apply only to some models. A loader reads them through `LoadContext.take`, which records their use.
OPTIONS = ("classes", "score", "iou", "max_boxes")
# The suffixes of the `--labels` files that can also hold the examples themselves.
_WITH_EXAMPLES = (*tables.SUFFIXES, ".npz", ".safetensors", ".pt", ".pth")
# For each library of models, by its prefix in MODEL: the package that it needs, and how to install the package.
ZOOS = {
    "torchvision": ("torchvision", "pip install torchvision"),
    "timm": ("timm", "pip install timm"),
    "hf": ("transformers", "pip install transformers soundfile jiwer"),
    "detectron2": ("detectron2", "conda-forge has it, and './nox -s detectron2' builds such an environment"),
}


def require_function(argument: str, function: str, signature: str, base: Path) -> Path:
    """Return the file's full path, after checking, without running it, that it is valid Python and defines `function`.

    A file with `import *` may get the function from elsewhere, so it passes. `signature` is used only in the error.
    """
    path = path_from(argument, base)
    try:
        source = path.read_bytes()
        # The source is passed as bytes, so that Python honours a byte order mark.
        table = symtable.symtable(source, argument, "exec")  # type: ignore[arg-type]
    except OSError as error:
        raise BadInput(f"cannot read {argument}: {error.strerror}") from error
    except SyntaxError as error:
        raise BadInput(f"{argument} is not valid Python: {error.msg} (line {error.lineno})") from error
    except ValueError as error:
        raise BadInput(f"{argument} is not valid Python: {error}") from error
    defined = function in table.get_identifiers() and table.lookup(function).is_local()
    if not defined and b"import *" not in source:
        raise BadInput(f"{argument} does not define {function}{signature}")
    return path


def _from_zoo(zoo: str, target: str, base: Path) -> ModelSpec:
    package, remedy = ZOOS[zoo]
    if not target:
        raise BadInput(f"{zoo}: needs a model's name after the colon")
    if find_spec(package) is None:
        raise BadInput(f"{zoo}:{target} needs {package}, which is not installed; {remedy}")
    path = path_from(target, base)
    if (zoo == "hf" and os.path.isdir(path)) or (zoo == "detectron2" and os.path.isfile(path)):  # noqa: PTH112, PTH113
        return ModelSpec(f"{zoo}:{Path(os.path.normpath(path)).name}", zoo, str(path), str(path))
    return ModelSpec(f"{zoo}:{target}", zoo, target)


def _is_torchscript(path: Path) -> bool:
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def parse(argument: str, base: Path = Path()) -> ModelSpec:
    """Return the spec of the model that a MODEL argument names. A relative path is resolved against `base`."""
    zoo, colon, target = argument.partition(":")
    if colon and zoo in ZOOS:
        return _from_zoo(zoo, target, base)
    if script := re.fullmatch(r"(.*\.py)(?::([^/]*))?", argument, re.IGNORECASE | re.DOTALL):
        function = script[2] or "build"
        path = require_function(script[1], function, "() returning (module, example_inputs)", base)
        return ModelSpec(f"{path.stem}:{function}" if script[2] else path.stem, "script", function, str(path))
    path = path_from(argument, base)
    if (suffix := path.suffix.lower()) in (".pt2", ".onnx"):
        if suffix == ".onnx" and (missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]):
            raise BadInput(f"an ONNX file is verified against ONNX Runtime: pip install {' '.join(missing)}")
        try:
            path.open("rb").close()
        except OSError as error:
            raise BadInput(f"cannot read {argument}: {error.strerror}") from error
        return ModelSpec(path.name, suffix[1:], file=str(path))
    if _is_torchscript(path):
        return ModelSpec(path.name, "torchscript", file=str(path))
    if suffix in (".pt", ".pth", ".pkl", ".ckpt", ".bin", ".safetensors"):
        raise BadInput(f"{argument} holds weights, not a model: name the model, and add --weights {argument}")
    if argument in catalog.SUITES or suffix == ".toml":
        raise BadInput(f"{argument!r} is a suite, not a model: use --suite {argument}")
    if colon:
        raise BadInput(f"unknown library {zoo!r} in {argument!r}: the known libraries are {', '.join(ZOOS)}")
    if argument not in catalog.MODELS:
        raise unknown("model", argument, catalog.MODELS)
    return ModelSpec(argument, target=argument)


def with_defaults(spec: ModelSpec) -> ModelSpec:
    """Return the spec with its defaults filled in. Raise `BadInput` if its options conflict."""
    if spec.images and spec.data:
        raise BadInput("--images and --data both give the examples; use only one of them")
    if spec.labels and not spec.data_path:
        if not Path(spec.labels).is_dir() and not spec.labels.lower().endswith(_WITH_EXAMPLES):
            raise BadInput(f"--labels {spec.labels} needs --images, the folder of the images that it labels")
        spec = replace(spec, data=spec.labels)
    if spec.images and not Path(spec.images).is_dir():
        raise BadInput(f"--images {spec.images} is not a folder; for a file of texts, tensors or sound, use --data")
    if spec.origin != "builtin":
        return spec
    info = catalog.MODELS[spec.target]
    size = spec.size or (info.quick_size if spec.quick else info.size)
    return replace(spec, size=size, weights=spec.weights or SYNTHETIC)
