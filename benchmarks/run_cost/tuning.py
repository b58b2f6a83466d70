"""What `tune` gains on trained models whose plain int8 is not right, and what its search costs beside NNCF's.

The text model needs $SENTENCES, a file with a sentence of a film review on each line, and the package nncf.
"""

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, measure
from harness.backends.export.graph import input_name
from harness.results import runs
from harness.results.cache import Cache

_DETR = "facebook/detr-resnet-50"
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PHOTOS = ("astronaut", "chelsea", "coffee", "camera", "stereo_motorcycle")
_CROPS = 1000
_FEW_CROPS = 20  # for the builds that are only timed
_SENTENCES = 1200
_THREADS = 2
_ROUNDS = 30

Feed = Mapping[str, Any]


def _write_crops(folder: Path, count: int) -> None:
    """Write random crops of scikit-image's photographs, half of them mirrored."""
    from PIL import Image, ImageOps
    from skimage import data

    folder.mkdir(exist_ok=True)
    photos = [getattr(data, name)() for name in _PHOTOS]
    images = [Image.fromarray(photo[0] if isinstance(photo, tuple) else photo).convert("RGB") for photo in photos]
    draw = random.Random(0)
    for number in range(count):
        image = images[number % len(images)]
        width, height = (round(side * draw.uniform(0.6, 1)) for side in image.size)
        left, top = draw.randint(0, image.width - width), draw.randint(0, image.height - height)
        crop = image.crop((left, top, left + width, top + height)).resize((320, 256))
        (ImageOps.mirror(crop) if number % 2 else crop).save(folder / f"{number}.jpg", quality=95)


def _run(folder: Path, *arguments: Any) -> dict[str, Any]:
    """Make a run, and return its seconds, its last row, the folder of that row's build, and any search."""
    seconds = measure([*TORCHDERBY, *arguments, f"--threads={_THREADS}", "--device=cpu"], folder, statuses=(0, 1))["s"]
    run = runs.read(max((folder / "results").iterdir()))
    row, keys, search = run.rows[-1], run.manifest.plan.models[0].cache, run.manifest.tuning
    build = Cache(folder / "cache" / "torchderby").find(keys.builds[row.backend]) if keys else None
    return {
        "s": seconds,
        "row": f"{row.status}, error {row.error:.1%} of {row.error_budget:.1%}, {row.mix.flags() or row.precision}",
        "build": str(build and build.folder),
        "search_s": search and search.seconds,
        "verdicts_s": search and sum(attempt.seconds for attempt in search.attempts if attempt.step == "verdict"),
        "attempts": search and len(search.attempts),
    }


def _three_builds(
    folder: Path, once: Once, name: str, flags: Sequence[str], data: str, other_data: str
) -> dict[str, dict[str, Any]]:
    """Tune the model on `data` with an empty cache, and then build its plain int8 and its fp32 on `other_data`."""
    commands = {
        "tuned": ("tune", data, "--precision=int8", "--resolve=10%"),
        "int8": ("check", other_data, "--precision=int8", "--inputs=2"),
        "fp32": ("check", other_data, "--inputs=2"),
    }
    return {key: once(f"{name}-{key}", partial(_run, folder, *words, *flags)) for key, words in commands.items()}


def _times_ms(models: Mapping[str, Callable[[Feed], Any]], feeds: Sequence[Feed]) -> dict[str, float]:
    """Return each model's median time for a call, from rounds in which every model takes a turn on all the feeds."""
    turns: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_ROUNDS):
        for name in random.sample(list(models), len(models)):
            time.sleep(0.1)  # The threads of the last turn stop spinning.
            models[name](feeds[0])
            started = time.perf_counter()
            for feed in feeds:
                models[name](feed)
            turns[name].append(1e3 * (time.perf_counter() - started) / len(feeds))
    return {name: statistics.median(times) for name, times in turns.items()}


def _lines(name: str, builds: Mapping[str, Mapping[str, Any]], ms: Mapping[str, float]) -> Iterator[str]:
    tuned = builds["tuned"]
    for key, build in builds.items():
        yield f"{name}, {key}: {ms[key]:.3g} ms; {build['row']}"
    yield (
        f"{name}: the result keeps {(ms['fp32'] - ms['tuned']) / (ms['fp32'] - ms['int8']):.0%} of plain int8's gain; "
        f"{tuned['attempts']} attempts took {tuned['search_s']:.0f} s, of which the verdicts took "
        f"{tuned['verdicts_s']:.0f} s; the whole command took {tuned['s']:.0f} s"
    )


def detr(folder: Path, once: Once) -> Iterator[str]:
    from harness.backends.onnxruntime import runtime

    (folder := folder / "tune-detr").mkdir(exist_ok=True)
    _write_crops(folder / "crops", _CROPS)
    _write_crops(folder / "few", _FEW_CROPS)
    flags = (f"hf:{_DETR}", "--size=256x320", "--backend=onnxruntime")
    builds = _three_builds(folder, once, "tune-detr", flags, "--images=crops", "--images=few")
    folders = {key: Path(build["build"]) for key, build in builds.items()}
    sessions = {key: runtime.Session(path, runtime.read_setup(path), "cpu", _THREADS) for key, path in folders.items()}
    image = np.random.default_rng(0).standard_normal((1, 3, 256, 320), np.float32)
    feed = {input_name(0): image, input_name(1): np.ones((1, 256, 320), np.int64)}
    yield from _lines("DETR", builds, _times_ms({key: one.run for key, one in sessions.items()}, [feed] * 3))


def sst2(folder: Path, once: Once) -> Iterator[str]:
    from transformers import AutoTokenizer

    from harness.backends.openvino import runtime

    (folder := folder / "tune-sst2").mkdir(exist_ok=True)
    sentences = random.Random(0).sample(Path(os.environ["SENTENCES"]).read_text().splitlines(), _SENTENCES)
    (folder / "texts.txt").write_text("\n".join(sentences))
    flags = (f"hf:{_SST2}", "--backend=openvino")
    builds = _three_builds(folder, once, "tune-sst2", flags, "--data=texts.txt", "--data=texts.txt")
    script = [sys.executable, Path(__file__).with_name("plain_nncf.py"), _SST2, "texts.txt", "nncf.xml"]
    once("tune-sst2-nncf", partial(measure, script, folder))

    properties = json.loads(Path(builds["fp32"]["build"], runtime.PROPERTIES).read_bytes())
    files = {key: Path(build["build"], runtime.MODEL) for key, build in builds.items()} | {"nncf": folder / "nncf.xml"}
    tokenizer = AutoTokenizer.from_pretrained(_SST2)
    encoded = (tokenizer(sentence, return_tensors="np") for sentence in sentences[:20])
    feeds = [{input_name(0): tokens["input_ids"], input_name(1): tokens["attention_mask"]} for tokens in encoded]
    ms = _times_ms({key: runtime.InferRequest(file, properties).run for key, file in files.items()}, feeds)
    yield from _lines("SST-2", builds, ms)
    yield f"SST-2, NNCF: {ms['nncf']:.3g} ms; {(folder / 'nncf.txt').read_text()}"
