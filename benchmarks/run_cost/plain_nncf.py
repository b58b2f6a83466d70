"""Quantise a text classifier for OpenVINO with NNCF's accuracy control, as its guide for transformers does.

It has as many texts to calibrate on as `tune` has, validates on the rest, and may change 5% of the answers.
Usage: plain_nncf.py MODEL TEXTS TARGET.xml
"""

# ruff: noqa: E402

import os
import sys
import time
from pathlib import Path

os.environ["NNCF_CI"] = "1"  # NNCF then sends no telemetry.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import nncf
import numpy as np
import openvino
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

name, texts, target = sys.argv[1:]
tokenizer, module = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name).eval()
encoded = [tokenizer(text, return_tensors="np") for text in Path(texts).read_text().splitlines()]
feeds = [{"input_0": tokens["input_ids"], "input_1": tokens["attention_mask"]} for tokens in encoded]

started = time.monotonic()
model = openvino.convert_model(module, example_input=tuple(map(torch.from_numpy, feeds[0].values())))
for port, input_name in zip(model.inputs, feeds[0], strict=True):
    port.get_tensor().set_names({input_name})
in_fp32 = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
examples = [(feed, in_fp32(feed)[0].argmax()) for feed in feeds[64:]]


def agreement(compiled, items):
    agrees = [float(compiled(feed)[0].argmax() == answer) for feed, answer in items]
    return float(np.mean(agrees)), agrees


quantised = nncf.quantize_with_accuracy_control(
    model,
    nncf.Dataset(feeds[:64]),
    nncf.Dataset(examples, lambda example: example[0]),
    agreement,
    max_drop=0.05,
    subset_size=64,
    model_type=nncf.ModelType.TRANSFORMER,
)
seconds = time.monotonic() - started
openvino.save_model(quantised, target, compress_to_fp16=False)
changed = 1 - agreement(openvino.compile_model(quantised, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), examples)[0]
Path(target).with_suffix(".txt").write_text(f"it changes {changed:.1%} of the answers, and took {seconds:.0f} s")
