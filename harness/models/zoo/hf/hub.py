"""Read a model's files from a folder, or from a single commit on Hugging Face's hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from packaging.version import Version

from harness.core import text_files
from harness.core.errors import BadInput, one_line
from harness.models import zoo
from harness.models.load_context import LoadContext

# Releases before 5.3 are reported to run a model's code even with trust_remote_code=False. This is the oldest release
# that the conformance test has passed on. pyproject.toml has the same floor, which an installer can be told to ignore.
_OLDEST_TRANSFORMERS = "5.20"
_NEEDS_CONFIG = "name a local folder that holds that file, and add --weights synthetic to avoid any download"


@dataclass(frozen=True)
class Repository:
    """A model's files. `name` is a folder or an id on the hub, and `commit` is None for a folder."""

    name: str
    commit: str | None
    remarks: list[str]

    @staticmethod
    def open(context: LoadContext) -> "Repository":
        """Return the repository that the spec names, and record the commit that its revision stands for."""
        if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
            raise BadInput(
                f"it needs transformers {_OLDEST_TRANSFORMERS} or later, and {transformers.__version__} is installed; "
                "older releases are not tested, and some can run code from a model's files"
            )
        if context.spec.file:
            return Repository(context.spec.file, None, context.remarks)
        name, _, revision = context.spec.target.partition("@")
        with zoo.fetching("its config.json", _NEEDS_CONFIG):
            config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision or None)
        context.revision = Path(config).parent.name  # The cache has a folder for each commit.
        return Repository(name, context.revision, context.remarks)

    def load(self, loader: Any, **options: Any) -> Any:
        """Call the `from_pretrained` of a class of transformers. Code that comes with the model is never run."""
        return loader.from_pretrained(self.name, revision=self.commit or "main", trust_remote_code=False, **options)

    def require(self, loader: Any, file: str) -> Any:
        """Return what `load` returns, or raise `BadInput` that names the file that it needs."""
        with zoo.fetching(f"its {file}", _NEEDS_CONFIG):
            return self.load(loader)

    def load_weights(self, model_class: Any, **options: Any) -> Any:
        """Return what `load` returns for a model's class, or raise `BadInput` with the cause."""
        with zoo.fetching("its weights"):
            try:
                return self.load(model_class, **options)
            except OSError:
                self._find("model.safetensors")  # transformers reports a file that the server refuses as missing.
                raise

    def _find(self, file: str) -> Path | None:
        """Return the local path of a file, or None if the model has no such file."""
        if self.commit is None:
            return path if (path := Path(self.name, file)).is_file() else None
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        if cached is not None:  # The cache also records that a commit lacks a file.
            return Path(cached) if isinstance(cached, str) else None
        with zoo.fetching(f"its {file}", _NEEDS_CONFIG):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
            except OSError as error:
                if zoo.is_offline(error):
                    self.remarks.append(f"It is loaded without a {file}, since none is cached and the hub is offline.")
                elif zoo.http_status(error) != 404:
                    raise
        return None

    def json(self, file: str) -> Any:
        """Return the content of a JSON file, or an empty dict if the model has no such file."""
        if (path := self._find(file)) is None:
            return {}
        try:
            return json.loads(text_files.decode(path.read_bytes(), f"its {file}"))
        except ValueError as error:
            raise BadInput(f"its {file} is not JSON ({one_line(error)})") from error
