"""Every transcript in the manual is what its commands print, apart from numbers and the order of lines."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from skimage import data

from harness.core.paths import ROOT

pytestmark = [pytest.mark.zoo, pytest.mark.fresh]

BLOCK = re.compile(r"```console\n(.*?)```", re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if BLOCK.search(page.read_text())]
# These differ from run to run: a run's id, any number, and the backend that wins.
VARYING = re.compile(r"\d{8}T\d{6}Z-\w+|[-+]?\d[\d,]*(\.\d+)?(e[-+]\d+)?|\w+(?= is fastest)")


def normalised(line):
    return " ".join(VARYING.sub("#", line).split())


@pytest.fixture
def folder(sandbox, monkeypatch):
    """A reader's folder, with the files that the pages tell them to have."""
    from huggingface_hub import constants, hf_hub_download

    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    for name in ("examples", "tests/cases/models"):
        shutil.copytree(ROOT / name, sandbox.folder / name)
    for name in ("model.onnx", "model_quantized.onnx"):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}"), sandbox.folder / name)
    (sandbox.folder / "photos").mkdir()
    for name, image in {"cat": data.chelsea(), "coffee": data.coffee()}.items():
        Image.fromarray(image).save(sandbox.folder / "photos" / f"{name}.jpg")
    return sandbox.folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_print_what_the_page_shows(page, sandbox, folder):
    for step in "".join(BLOCK.findall(page.read_text())).split("$ ")[1:]:
        command, *shown = step.splitlines()
        program, *words = shlex.split(command)
        if program == "python":
            output = subprocess.check_output([sys.executable, *words], cwd=folder, text=True)
        else:
            output = sandbox.call(*words, CUDA_VISIBLE_DEVICES="")[0]
        printed = list(map(normalised, output.splitlines()))
        for line in map(normalised, shown):
            starts = line.endswith("...") and any(
                other.startswith(line.removesuffix("...").strip()) for other in printed
            )
            assert starts or line in printed, f"{command} does not print {line!r}:{os.linesep}{output}"
