"""What is read from a model's files on Hugging Face's hub or in a folder, and what the user is told if that fails."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

from harness import BadInput
from harness.core.model_spec import ModelSpec
from harness.models import loading
from harness.models.load_context import LoadContext
from harness.models.restoring import fresh_workload
from tests.conformance import tiny_models

pytestmark = pytest.mark.slow

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve a tiny model on loopback as the hub does. Return a dict of the statuses with which files are refused."""
    folders = {
        commit: Path(tiny_models.of_text(tmp_path / name, "BertForSequenceClassification", num_labels=2 + number))
        for number, (name, commit) in enumerate(COMMITS.items())
    }
    refusals = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, file = self.path.partition("/resolve/")[2].partition("/")
            commit = COMMITS.get(revision, revision)
            path = folders.get(commit, tmp_path / "absent") / file
            status = refusals.get(file, 200 if path.is_file() else 404)
            content = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {
                "Content-Length": len(content),
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha256(content).hexdigest(),
            }
            if status == 404:
                headers["X-Error-Code"] = "EntryNotFound" if commit in folders or not file else "RevisionNotFound"
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
        yield refusals
        server.shutdown()


def load(target):
    context = LoadContext(ModelSpec(f"hf:{target}", "hf", target))
    return loading.read(context), context


def test_a_revision_is_pinned_and_its_commit_is_recorded(hub):
    loaded = [load(target) for target in ("acme/net", "acme/net@v1")]
    assert [(len(workload.names), context.revision) for workload, context in loaded] == [(2, "a" * 40), (3, "b" * 40)]
    with pytest.raises(BadInput, match=r"answers 404: .*@REVISION"):
        load("acme/net@v2")


@pytest.mark.parametrize(
    ("file", "status", "remedy"),
    [("config.json", 401, "gated"), ("model.safetensors", 403, "HF_TOKEN"), ("modules.json", 429, "too many requests")],
)
def test_a_refusal_has_its_own_remedy_and_is_never_taken_for_a_missing_file(hub, file, status, remedy):
    hub[file] = status
    with pytest.raises(BadInput, match=f"answers {status}: .*{remedy}"):
        load("acme/net")


def test_an_old_transformers_is_refused_before_anything_is_read(monkeypatch):
    monkeypatch.setattr("harness.models.zoo.hf.hub.transformers.__version__", "5.2.0")
    with pytest.raises(BadInput, match=r"needs transformers 5\.20 or later, and 5\.2\.0 is installed"):
        load("acme/net")
    assert '"transformers>=5.20"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_a_checkpoint_in_half_precision_says_so(load_job, tmp_path):
    job, info = load_job(f"hf:{tiny_models.of_text(tmp_path / 'half', 'LlamaForCausalLM', dtype=torch.bfloat16)}")
    assert (info.saved_in, fresh_workload(job).module.dtype) == ("bf16", torch.float32)


def test_other_weights_keep_the_generation_config(load_job, tmp_path):
    model = tiny_models.whisper(tmp_path / "whisper", language="de")
    rules = [
        load_job(f"hf:{model}", task="generate", new_tokens=4, **flags)[0].program.cache_parts
        for flags in ({}, {"weights": f"{model}/model.safetensors"})
    ]
    ids = json.loads(Path(model, "tokenizer.json").read_text())["model"]["vocab"]
    assert rules[1] == rules[0]
    assert rules[1]["start"] == [[ids[f"<|{name}|>"]] for name in ("de", "transcribe", "notimestamps")]
