"""The README, the tutorial and CONTRIBUTING.md, as a reader would follow them."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

from harness.cli import parsers
from harness.report import page
from harness.results import runs

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def write_files(text, sandbox):
    """Those of its examples that begin with a file's name."""
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", text, re.DOTALL):
        sandbox.write(name, source)


def commands(text):
    """The arguments of each `torchderby` command that it shows."""
    lines = re.findall(rf"^(?:\$ )?torchderby ((?:{'|'.join(parsers.HELP)})\b.*)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if "[options]" not in line]


@pytest.mark.fresh
def test_the_own_model_example_runs(sandbox):
    write_files(README, sandbox)
    command = next(words for words in commands(README) if words[:2] == ["run", "my_model.py"])
    sandbox.write("suites/__init__.py", "raise ImportError('a folder of the user shadows the package')")
    out, err = sandbox.call(*command, "--quick", "--device=cpu")
    lines = out.strip().splitlines()
    assert re.fullmatch(r"my_model: \w+ and \w+ are correct; a quick run gives no .*", lines[0])
    assert lines[-1] == f"To find the fastest: torchderby {shlex.join(command)} --device cpu"
    assert "left)" in err
    assert len(list(sandbox.folder.glob("reports/*/index.html"))) == 1


@pytest.mark.slow
def test_the_tutorial_ends_with_a_folder_that_finds_the_cat(sandbox, monkeypatch):
    from huggingface_hub import constants, hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the tutorial's model cannot be downloaded: {error}")
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    (sandbox.folder / "photos").mkdir()
    for name, image in {"cat": data.chelsea(), "coffee": data.coffee()}.items():
        Image.fromarray(image).save(sandbox.folder / "photos" / f"{name}.jpg")
    tutorial = (ROOT / "docs" / "tutorial.md").read_text()
    run, save = commands(tutorial)
    out, _ = sandbox.call(*run, "--device=cpu", "--budget=1")
    assert sorted(re.findall(r"^(\w+) +ok ", out, re.MULTILINE)) == ["eager", "inductor", "onnxruntime"]
    assert sandbox.call(*save)[0].strip() in tutorial
    script = shlex.split(re.search(r"^\$ python (.*)$", tutorial, re.MULTILINE)[1])
    printed = subprocess.check_output([sys.executable, *script], cwd=sandbox.folder)
    assert json.loads(printed)["classes"][0]["name"].startswith("Egyptian cat")


@pytest.mark.slow
@pytest.mark.fresh
def test_the_worked_backend_is_verified(sandbox):
    text = (ROOT / "CONTRIBUTING.md").read_text()
    write_files(text, sandbox)
    entry = re.search(r'\[project.entry-points."torchderby.backends"\]\n(.*)', text)[1].replace('"', "")
    sandbox.write("example-1.dist-info/METADATA", "Name: example\nVersion: 1\n")
    sandbox.write("example-1.dist-info/entry_points.txt", f"[torchderby.backends]\n{entry}\n")
    (command,) = commands(text)
    out, _ = sandbox.call(*command, PYTHONPATH=str(sandbox.folder))
    assert "eager and exported are correct" in out


def test_every_command_in_the_manual_is_accepted():
    by_name = parsers.build()[1]
    shown = [words for file in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) for words in commands(file.read_text())]
    assert len(shown) > 40
    shown += [
        words for parser in by_name.values() for words in commands(textwrap.dedent(parser.epilog.partition("\n")[2]))
    ]
    assert len(shown) > 70
    for name, *words in shown:
        by_name[name].parse_intermixed_args(words)


def test_the_readme_is_short():
    assert len(README.split()) < 700


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in ROOT.glob("docs/**/*.md")) <= 24_000


def test_the_committed_page_is_what_the_code_draws(tmp_path):
    run_id = re.search(r"docs/reports/([^/]+)/index.html", README)[1]
    drawn = page.write([runs.read(ROOT / "results" / run_id)], tmp_path)
    for name in ("index.html", "cases.csv"):
        fresh = drawn.with_name(name).read_bytes() == (ROOT / "docs" / "reports" / run_id / name).read_bytes()
        assert fresh, f"run 'torchderby report {run_id} --reports docs/reports', and commit it"
