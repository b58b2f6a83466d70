"""What a worker is told about the model at hand."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from harness.core import trees
from harness.core.backend import Settings
from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload
from harness.sources import snapshot
from harness.sources.spec import ModelSpec


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    settings: Settings
    folder: Path  # holds the snapshot

    @staticmethod
    def parse(message: dict[str, Any]) -> "Job":
        shapes = tuple(tuple(map(tuple, call)) for call in message["settings"]["shapes"])
        settings = Settings(**message["settings"] | {"shapes": shapes})
        size = message["spec"].get("size")
        return Job(ModelSpec(**message["spec"] | {"size": size and tuple(size)}), settings, Path(message["folder"]))

    @property
    def snapshot_file(self) -> Path:
        return self.folder / "workload.pt"

    @property
    def layout_file(self) -> Path:
        """The example's output, whose nesting a runtime's flat list is put back into."""
        return self.folder / "layout.pt"

    @property
    def album_file(self) -> Path:
        """The user's pictures and labels, if any were given."""
        return self.folder / "album.json"

    def keep_layout(self, output: Any) -> None:
        hollow = trees.map_tensors(lambda tensor: tensor.new_empty([min(side, 2) for side in tensor.shape]), output)
        try:
            torch.save(hollow, self.layout_file, pickle_module=cloudpickle)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BadInput(f"its output cannot be pickled ({one_line(error)}); return plain containers") from error

    def layout(self) -> Any:
        return torch.load(self.layout_file, weights_only=False)

    @property
    def detector_file(self) -> Path:
        """It exists if the model has post-processing."""
        return self.folder / "detector"

    def configure_torch(self) -> None:
        """True float32 and the thread budget, whatever a model's file has set."""
        torch.set_num_threads(self.settings.threads)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False  # the newer `fp32_precision` makes torch.export raise
        torch.backends.cudnn.benchmark = True  # the other runtimes search for their kernels too

    def fresh_workload(self) -> Workload:
        workload = snapshot.restore(self.spec, self.snapshot_file, self.settings.device)
        self.configure_torch()
        return workload
