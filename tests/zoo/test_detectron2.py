import pickle
from dataclasses import replace

import pytest
import torch

import suites
from harness.models import loading, spec
from harness.models.load_context import LoadContext

pytestmark = pytest.mark.detectron2


def load(config, **fields):
    return loading.read(LoadContext(replace(spec.parse(f"detectron2:{config}"), **fields)))


@pytest.mark.parametrize("size", [(256, 320), (203, 333)])
@torch.no_grad()
def test_our_fcos_finds_the_boxes_that_detectron2s_does(tmp_path, size):
    ours = suites.load("fcos")
    torch.save({"model": ours.module.state_dict()}, tmp_path / "model.pth")
    real = load("COCO-Detection/fcos_R_50_FPN_1x.py", weights=str(tmp_path / "model.pth"), size=size, score=0.1)
    (wanted,) = real.postprocess(real.module(*real.inputs))
    (found,) = ours.postprocess(ours.module(*real.inputs), score=0.1)
    assert len(wanted["boxes"]) > 20
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-4)
    assert real.names[:3] == ours.names[:3]


@pytest.mark.parametrize(
    "config", ["COCO-Detection/retinanet_R_50_FPN_1x.yaml", "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"]
)
@torch.no_grad()
def test_a_zoo_pickle_with_other_classes_loads(tmp_path, config):
    made = load(config, weights="synthetic", classes=3, quick=True, max_boxes=5, score=0.01)
    arrays = {key: value.numpy() for key, value in made.module.network.state_dict().items()}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    again = load(config, weights=str(tmp_path / "model.pkl"), quick=True, max_boxes=5, score=0.01)
    (found,) = output = again.module(*again.inputs)
    torch.testing.assert_close(output, made.module(*made.inputs))
    assert 0 < len(found["boxes"]) <= 5
    assert len(again.names) == 3
