"""Small models with synthetic weights. Nothing here is downloaded; tests/zoo has the trained ones."""

import socket
from urllib.error import URLError

import pytest
import torch

from harness import BadInput
from harness.core.model_spec import ModelSpec
from harness.data import imaging
from harness.models import loading, spec
from harness.models.load_context import LoadContext
from harness.models.restoring import fresh_workload

pytestmark = pytest.mark.slow


def load(argument, weights="synthetic", **fields):
    return loading.read(LoadContext(ModelSpec(**vars(spec.parse(argument)) | {"weights": weights} | fields)))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise URLError(socket.gaierror("no network"))

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("torch.hub.urlopen", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize("model", ["torchvision:squeezenet1_1", "timm:test_resnet", "hf:nobody/nothing"])
def test_being_offline_is_reported_with_a_remedy(model):
    with pytest.raises(BadInput, match=r"offline.*--weights synthetic"):
        load(model, weights=None)


@pytest.mark.parametrize(("model", "meant"), [("torchvision:resnet_18", "resnet18"), ("timm:resnet_18", "resnet18")])
def test_a_wrong_name_gets_a_suggestion(model, meant):
    with pytest.raises(BadInput, match=f"did you mean '{meant}'"):
        load(model)


@pytest.mark.parametrize("model", ["torchvision:efficientnet_b0", "timm:test_convnext", "timm:test_vit"])
@torch.no_grad()
def test_synthetic_weights_leave_the_output_depending_on_the_input(model):
    workload = load(model, batch=2, size=(64, 64))
    first, second = output = workload.module(*workload.inputs)
    assert 0.3 < output.std() < 3
    assert (first - second).norm() > 0.01 * first.norm()


def test_timms_preprocessing_is_its_own(photos):
    import timm

    workload, image = load("timm:test_resnet"), imaging.read(photos / "285" / "chelsea.png")
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(workload.module))
    torch.testing.assert_close(workload.preprocess(image), theirs(image))


@pytest.mark.parametrize("model", ["torchvision:shufflenet_v2_x0_5", "timm:test_resnet"])
def test_a_checkpoint_sets_the_classes(tmp_path, model):
    torch.save(state := load(model, classes=7, size=(64, 64)).module.state_dict(), tmp_path / "tuned.pt")
    workload = load(model, weights=str(tmp_path / "tuned.pt"))
    torch.testing.assert_close(workload.module.state_dict(), state)
    assert len(workload.names) == 7


@pytest.mark.parametrize(
    ("name", "size"),
    [("ssdlite320_mobilenet_v3_large", None), ("fcos_resnet50_fpn", (64, 90)), ("retinanet_resnet50_fpn", (64, 90))],
)
@torch.no_grad()
def test_one_stage_detectors_give_the_boxes_that_torchvision_gives(name, size):
    workload = load(f"torchvision:{name}", size=size)
    (ours,), (theirs,) = (
        workload.postprocess(workload.module(*workload.inputs)),
        workload.module.network(list(*workload.inputs)),
    )
    assert len(theirs["boxes"]) > 10
    torch.testing.assert_close(ours, {key: theirs[key] for key in ours}, atol=1e-3, rtol=1e-4)


def test_hugging_faces_keywords_and_output_classes_work(sandbox, load_job, photos):
    import transformers

    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    config.num_labels = 1000
    (network := transformers.ViTForImageClassification(config).eval()).save_pretrained("vit")
    (processor := transformers.ViTImageProcessor()).save_pretrained("vit")
    job, info = load_job("hf:vit", labels=photos)
    workload = fresh_workload(job)
    theirs = network(**processor(imaging.read(photos / "285" / "chelsea.png"), return_tensors="pt"))
    torch.testing.assert_close(workload.module(**workload.kwargs).logits, theirs.logits)

    torch.save({"state_dict": {f"net.{key}": value for key, value in network.state_dict().items()}}, "trained.ckpt")
    job, info = load_job("hf:vit", weights="trained.ckpt")
    torch.testing.assert_close(fresh_workload(job).module.state_dict(), network.state_dict())
    assert info.remarks == ["Of the file's weights, those under 'state_dict.net' are used."]

    torch.save({key: value for key, value in network.state_dict().items() if key != "classifier.bias"}, "part.pt")
    with pytest.raises(BadInput, match=r"1 missing \(classifier\.bias"):
        load_job("hf:vit", weights="part.pt")


def test_a_published_model_may_lack_only_tensors_that_inference_does_not_read(sandbox, load_job):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    network = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7)).eval()
    for folder, lacking in {"usual": "wav2vec2.masked_spec_embed", "broken": "lm_head.bias"}.items():
        network.save_pretrained(folder, state_dict={k: v for k, v in network.state_dict().items() if k != lacking})
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    job, info = load_job("hf:usual")
    workload = fresh_workload(job)
    torch.testing.assert_close(workload.module(**workload.kwargs).logits, network(**workload.kwargs).logits)
    assert "Its weights lack wav2vec2.masked_spec_embed, which it does not read." in info.remarks
    with pytest.raises(BadInput, match=r"1 missing \(lm_head\.bias"):
        load_job("hf:broken")
