"""Published models, saved for ONNX Runtime by the real command, answer new inputs as their own libraries do."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from tests.conformance import libraries
from tests.zoo import voice

pytestmark = pytest.mark.zoo

STORY = "Maria Keller left Siemens in 2019, and now teaches physics in Lisbon. "
FILLER = "The committee met again on the following day, and once more it failed to agree on anything at all. "
TEXTS = ["Dull.", STORY, STORY + 40 * FILLER]  # The last is longer than any of these models takes.
QUESTION = "Where does Maria teach?"
CONTEXTS = [STORY, 25 * FILLER + STORY + 10 * FILLER]


@pytest.fixture
def saved(sandbox):
    """Return a function that checks and saves a model, and returns a function that runs the folder's script."""
    sandbox.write("texts.txt", "\n".join(["Yes", "The train was late, but the view was lovely.", 50 * FILLER]))
    passages = ["No", "The moon pulls on the oceans.", 50 * FILLER]
    sandbox.write("pairs.tsv", "\n".join(["query\tpassage", *(f"Why?\t{passage}" for passage in passages)]))

    def saved(model, *flags):
        _, rows = sandbox.race("check", model, *flags, backends=["onnxruntime"])
        assert [row["status"] for row in rows.values()] == ["ok", "ok"], [row["reason"] for row in rows.values()]
        sandbox.call("save", "latest", model, "onnxruntime", "kept")

        def script(*arguments):
            output = subprocess.check_output([sys.executable, sandbox.folder / "kept" / "run.py", *arguments])
            return list(map(json.loads, output.splitlines()))

        script.row = rows[model, "onnxruntime"]
        return script

    return saved


@pytest.mark.parametrize("model", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"])
def test_embeddings(saved, model):
    libraries.embeddings(saved(f"hf:{model}", "--data=texts.txt"), model, TEXTS)


def test_ranking(saved):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    libraries.ranking(saved(f"hf:{model}", "--data=pairs.tsv"), model, QUESTION, TEXTS)


def test_text_classes_at_a_pinned_revision(saved, sandbox):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    libraries.text_classes(saved(f"hf:{model}@main", "--data=texts.txt"), model, TEXTS)
    (planned,) = json.loads(next(sandbox.folder.glob("results/*/run.json")).read_text())["plan"]["models"]
    assert len(planned["revision"]) == 40


def test_entities(saved):
    model = "dslim/bert-base-NER"
    libraries.entities(saved(f"hf:{model}", "--data=texts.txt"), model, TEXTS)


def test_answers(saved):
    script = saved("hf:distilbert/distilbert-base-cased-distilled-squad", "--data=pairs.tsv")
    libraries.answers(script, QUESTION, CONTEXTS, [(62, 68, 0.895699), (2526, 2543, 1.148919)])


@pytest.mark.parametrize(
    ("model", "generating"), [("facebook/wav2vec2-base-960h", {}), ("openai/whisper-tiny", {"max_new_tokens": 99})]
)
def test_transcripts(saved, sandbox, model, generating):
    short, second, third = voice.SENTENCES
    said = {"short.wav": [short], "middle.wav": [second], "long.wav": [third, second, third]}
    for name, sentences in said.items():
        voice.speak(sandbox.folder / "clips" / name, *sentences)
    sandbox.write("said.csv", "file,transcript\n" + "\n".join(f"{name},{' '.join(said[name])}" for name in said))
    script = saved(f"hf:{model}", "--data=clips", "--labels=said.csv")
    assert (script.row["metric"], script.row["metric_change"]) == ("word error rate", 0)
    assert script.row["metric_value"] < 0.1
    new = [voice.speak(sandbox.folder / "new.wav", third), voice.speak(sandbox.folder / "longer.wav", second, short)]
    libraries.transcripts(script, model, new, **generating)


def test_translation(saved):
    model = "google-t5/t5-small"
    script = saved(f"hf:{model}", "--task=generate", "--new-tokens=24")
    prompts = [f"translate English to German: {text}" for text in ("Thank you.", STORY + 2 * FILLER)]
    libraries.generated(script, model, prompts, new_tokens=24)


@pytest.fixture
def files(photos):
    return sorted(photos.glob("*/*.png"))


def test_image_classes(saved, files):
    model = "google/vit-base-patch16-224"
    libraries.image_classes(saved(f"hf:{model}"), model, files)


def test_image_embeddings(saved, files):
    model = "facebook/dinov2-small"
    libraries.image_embeddings(saved(f"hf:{model}"), model, files)


def test_detr_finds_the_cat_and_the_cup(saved, photos):
    model, size = "facebook/detr-resnet-50", (800, 1200)
    script = saved(f"hf:{model}", f"--images={photos}")
    assert script.row["boxes_compared"] > 0
    files = [photos / "285" / "chelsea.png", photos / "967" / "coffee.png"]
    cat, coffee = ({box["name"] for box in line["detections"]} for line in script(*files))
    assert ("cat" in cat, "cup" in coffee) == (True, True)
    libraries.detections(script, model, files[1:], size, pixels=1.5, score=1e-3)  # This one needs no padding.


def _timm():
    import timm

    network = timm.create_model("resnet50.a1_in1k", pretrained=True)
    return network, timm.data.create_transform(**timm.data.resolve_model_data_config(network)), []


def _torchvision():
    """torchvision's own weights are not on the hub, so its network gets timm's, which have the same keys."""
    import safetensors.torch
    import torchvision
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    network = torchvision.models.resnet50()
    network.load_state_dict(safetensors.torch.load_file(weights))
    return network, torchvision.models.ResNet50_Weights.DEFAULT.transforms(), [f"--weights={weights}"]


@pytest.mark.parametrize(("model", "own"), [("timm:resnet50.a1_in1k", _timm), ("torchvision:resnet50", _torchvision)])
@torch.no_grad()
def test_resnets(saved, files, model, own):
    network, transform, flags = own()
    expected = network.eval()(torch.stack([transform(Image.open(file).convert("RGB")) for file in files])).topk(5)
    lines = saved(model, *flags)(*files)
    assert [[entry["label"] for entry in line["classes"]] for line in lines] == expected.indices.tolist()
    outputs = torch.tensor([[entry["output"] for entry in line["classes"]] for line in lines])
    torch.testing.assert_close(outputs, expected.values, atol=1e-3, rtol=0)
