"""A package index in a folder, with releases of a small runtime, and a backend for it. Nothing is downloaded."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

# It calls the module `passes` times, and adds `offset` to the answer.
_RUNTIME = """
__version__ = {reports!r}

def run(module, inputs):
    for _ in range({passes}):
        output = module(*inputs)
    return output + {offset}
"""
_BACKEND = """
import torch
from harness.backends.eager import InTorch, TorchRunnable

class Acme(InTorch):
    times_kernels = False

    def packages(self, device):
        return ["acme-runtime"]

    def version(self):
        import acme_runtime

        return acme_runtime.__version__

    def load(self, source, settings, folder):
        import acme_runtime

        return TorchRunnable(lambda *inputs: acme_runtime.run(source.module, inputs), settings, torch.no_grad)
"""


def _wheel(folder: Path, version: str, tag: str = "py3-none-any", **behaviour: object) -> str:
    info = f"acme_runtime-{version}.dist-info"
    members = {
        "acme_runtime.py": _RUNTIME.format(**{"reports": version, "passes": 10, "offset": 0, **behaviour}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: acme-runtime\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / (name := f"acme_runtime-{version}-{tag}.whl"), "w") as wheel:
        for path, text in members.items():
            wheel.writestr(path, text)
    return name


def write(folder: Path, releases: Mapping[str, Mapping[str, object]]) -> dict[str, str]:
    """Each release may have a wheel's `tag`, `passes`, `offset`, and a version that it `reports`, or be `yanked`.

    Returns the environment variables with which torchderby has the backend `acme`, and uv this index alone.
    """
    (project := folder / "index" / "acme-runtime").mkdir(parents=True)
    wheels = [_wheel(project, version, **behaviour) for version, behaviour in releases.items()]
    marks = [" data-yanked" if behaviour.get("yanked") else "" for behaviour in releases.values()]
    links = (f'<a href="{name}"{mark}>{name}</a>\n' for name, mark in zip(wheels, marks, strict=True))
    (project / "index.html").write_text("".join(links))
    (info := folder / "site" / "acme_backend-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torchderby.backends]\nacme = acme_backend:Acme\n")
    (info.parent / "acme_backend.py").write_text(_BACKEND)
    path = os.pathsep.join(filter(None, [str(info.parent), os.environ.get("PYTHONPATH")]))
    index = project.parent.as_uri()
    return {"PYTHONPATH": path, "UV_DEFAULT_INDEX": index, "UV_EXTRA_INDEX_URL": index, "UV_NO_CONFIG": "1"}
