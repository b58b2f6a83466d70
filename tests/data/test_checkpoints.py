import argparse
import os
import pickle
import re
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import suites
from harness import BadInput
from harness.data import checkpoints, weights
from suites import yolov7
from suites.weights import blank

pytestmark = pytest.mark.slow


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def as_detectron2(state, path):
    arrays = {key: value.numpy() for key, value in state.items()}
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol=2))


WRITERS = {
    "plain": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "parallel": lambda state, path: torch.save(prefixed("module._orig_mod.", state), path),
    "lightning": lambda state, path: torch.save({"state_dict": prefixed("model.", state), "epoch": 3}, path),
    "training": lambda state, path: torch.save({"model": state, "args": argparse.Namespace(rate=np.float64(1))}, path),
    "averaged": lambda state, path: torch.save({"model": network(2).state_dict(), "ema": state}, path),
    "whole": lambda state, path: torch.save(nn.DataParallel(network(1)), path),
    "detectron2": as_detectron2,
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_weights(tmp_path, form):
    WRITERS[form](state := network(1).state_dict(), tmp_path / "weights")
    weights.load(loaded := network(0), checkpoints.read(tmp_path / "weights"))
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)


GOOD, RAW = network(1).state_dict(), network(2).state_dict()
PARAMETERS = {key: value for key, value in RAW.items() if "running" not in key}
ONE = torch.tensor(1)
LAYOUTS = {
    "loss": ({"state_dict": prefixed("net.", GOOD) | {"criterion.weight": ONE}}, "'state_dict.net'.*criterion.weight"),
    "loss, no prefix": ({"state_dict": GOOD | {"loss_fn.pos_weight": ONE}}, "loss_fn.pos_weight.*left out"),
    "a part compiled": ({"model": {key.replace("3.", "3._orig_mod."): GOOD[key] for key in GOOD}}, "'model'"),
    "a part parallel": ({"model": {key.replace("0.", "0.module."): GOOD[key] for key in GOOD}}, "'model'"),
    "AveragedModel": ({"model": RAW, "model_ema": prefixed("module.", GOOD) | {"n_averaged": ONE}}, "'model_ema'"),
    "average by prefix": (prefixed("model.", RAW) | prefixed("model_ema.module.", GOOD), "'model_ema' are used"),
    "average of parameters": ({"model": GOOD, "ema": PARAMETERS}, "'model' are used.*'ema' were not used"),
    "average as a list": (
        {"model": GOOD, "ema": {"shadow_params": [*PARAMETERS.values()]}},
        "'ema.shadow.*not fully fit",
    ),
    "ema_pytorch": (
        {"model": RAW, "ema": prefixed("online_model.", RAW) | prefixed("ema_model.", GOOD) | {"step": ONE}},
        "'ema.ema_model' are used",
    ),
    "MMEngine": ({"state_dict": GOOD, "ema_state_dict": prefixed("module.", RAW) | {"steps": ONE}}, "'state_dict'"),
    "BasicSR": ({"params": RAW, "params_ema": GOOD}, "'params_ema' are used"),
    "list": ([GOOD, {"state": {0: {"exp_avg": ONE}}}, 3], "'0' are used.$"),
    "best and last": ({"model": RAW, "best_model": GOOD}, "'best_model' are used"),
    "two models": ({"critic": nn.Linear(2, 2).state_dict(), "actor": GOOD}, "'actor' are used"),
    "twice the same": ({"one": GOOD, "other": dict(GOOD)}, "'one' are used"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_set_that_fits_whole_is_taken_and_named(tmp_path, layout):
    content, said = LAYOUTS[layout]
    torch.save(content, tmp_path / "weights")
    weights.load(loaded := network(0), checkpoint := checkpoints.read(tmp_path / "weights"))
    torch.testing.assert_close(loaded.state_dict(), GOOD, rtol=0, atol=0)
    assert re.search(said, checkpoint.note)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ([GOOD, RAW], r"several sets .*'0', '1'"),
        (prefixed("student.", GOOD) | prefixed("teacher.", RAW), r"several sets .*'student', 'teacher'"),
        ({"model": RAW, "ema": GOOD, "best": dict(RAW)}, r"several sets .*'ema', 'best'"),
        ({"ema": PARAMETERS}, r"under 'ema', do not fit.*2 missing \(1.running_mean"),
        (prefixed("model.", GOOD | {"4.weight": ONE}), r"1 unexpected \(4.weight"),
    ],
)
def test_no_set_is_guessed_or_taken_in_part(tmp_path, content, said):
    torch.save(content, tmp_path / "weights")
    with pytest.raises(BadInput, match=said):
        weights.load(network(0), checkpoints.read(tmp_path / "weights"))


def test_a_model_that_wraps_the_saved_network_takes_its_weights(tmp_path):
    torch.save(GOOD, tmp_path / "weights")
    weights.load(nn.ModuleDict({"inner": (loaded := network(0))}), checkpoints.read(tmp_path / "weights"))
    torch.testing.assert_close(loaded.state_dict(), GOOD, rtol=0, atol=0)


@pytest.mark.parametrize(
    "beside", [{"classes": ["b", "a"]}, {"class_to_idx": {"a": 1, "b": 0}}, {"names": {1: "a", 0: "b"}}]
)
def test_names_are_read_in_the_order_of_their_numbers(tmp_path, beside):
    torch.save({"model": GOOD} | beside, tmp_path / "weights")
    assert checkpoints.read(tmp_path / "weights").names == ["b", "a"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(tmp_path, dtype):
    torch.save(network(1).to(dtype).state_dict(), tmp_path / "weights")
    weights.load(loaded := network(0), checkpoints.read(tmp_path / "weights"))
    torch.testing.assert_close(loaded.state_dict(), network(1).to(dtype).float().state_dict(), rtol=0, atol=0)


def test_a_mismatch_names_keys_and_shapes_and_loads_nothing(tmp_path):
    state = network(1).state_dict() | {"3.bias": torch.ones(5), "spare": torch.ones(2, 3)}
    del state["0.bias"]
    torch.save(state, tmp_path / "weights")
    with pytest.raises(BadInput, match=r"missing \(0.bias \(4,\)\).*spare \(2, 3\).*3.bias is \(5,\), not \(2,\)"):
        weights.load(loaded := network(0), checkpoints.read(tmp_path / "weights"))
    torch.testing.assert_close(loaded.state_dict(), network(0).state_dict())


@pytest.mark.parametrize("form", ["plain", "legacy", "safetensors", "detectron2"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.99])
def test_a_truncated_file_is_named(tmp_path, form, kept):
    WRITERS[form](network(1).state_dict(), path := tmp_path / "cut.pt")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(BadInput, match=r"cannot read weights from .*cut\.pt"):
        checkpoints.read(path)


@pytest.mark.parametrize("write", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
@pytest.mark.parametrize("way", ["system", "eval", "subprocess", "numpy", "torch"])
def test_no_file_runs_code(tmp_path, write, way):
    sign = tmp_path / "ran"

    class Trap:
        def __reduce__(self):
            return {
                "system": (os.system, (f"touch {sign}",)),
                "eval": (eval, (f"open({str(sign)!r}, 'w')",)),
                "subprocess": (subprocess.call, (["touch", str(sign)],)),
                "numpy": (np.savetxt, (str(sign), [1])),
                "torch": (torch.save, (1, str(sign))),
            }[way]

    write({"model": {"weight": np.ones(2)}, "extra": Trap()}, tmp_path / "weights")
    with suppress(BadInput):
        checkpoints.read(tmp_path / "weights")
    assert not sign.exists()


def test_yolov7_takes_classes_names_and_anchors_from_a_whole_module(tmp_path, pickle_as_upstream):
    state = yolov7.synthetic_state(blank(yolov7.YOLOv7, 13))
    state["model.105.anchor_grid"] += 1
    names = [f"part {number}" for number in range(13)]
    workload = suites.load("yolov7", pickle_as_upstream(state, tmp_path / "best.pt", names))
    assert workload.names == names
    assert workload.module(torch.zeros(1, 3, 32, 32)).shape == (1, 63, 18)
    assert workload.module.state_dict()["model.105.anchor_grid"].equal(state["model.105.anchor_grid"])


@pytest.mark.parametrize(("layer", "name"), [(77, "tiny"), (121, "x"), (118, "w6"), (122, "w6")])
def test_other_variants_of_yolov7_are_pointed_to_a_file(tmp_path, pickle_as_upstream, layer, name):
    path = pickle_as_upstream({f"model.{layer}.anchor_grid": torch.ones(3)}, tmp_path / "variant.pt", None)
    with pytest.raises(BadInput, match=rf"YOLOv7-{name},.*FILE\.py"):
        suites.load("yolov7", path)


def test_fcos_takes_detectron2s_pickle_with_other_classes(tmp_path):
    state = suites.load("fcos").module.state_dict()
    state |= {key: value[:3] for key, value in state.items() if "cls_score" in key}
    as_detectron2(state | {"pixel_mean": torch.tensor([103.53, 116.28, 123.675])}, tmp_path / "model.pkl")
    torch.testing.assert_close(suites.load("fcos", tmp_path / "model.pkl").module.state_dict(), state)
