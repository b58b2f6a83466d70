"""Generation through the real command and the real compilers, with tiny models."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.text_models import generator, save_generator, sentences

SETTING = "--task=generate", "--dim=length=16", "--new-tokens=5"


def saved_script(sandbox, model, backend, *operands):
    sandbox.call("save", "latest", model, backend, backend, "--force")
    command = [sys.executable, sandbox.folder / backend / "run.py", *operands]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def greedy(kind, folder, prompt):
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")["input_ids"]
    made = generator(kind).generate(ids, max_new_tokens=5, do_sample=False, attention_mask=torch.ones_like(ids))
    return [token for token in made[0, ids.shape[1] :].tolist() if token != 4]


@pytest.mark.slow
def test_a_causal_model_is_timed_and_its_saved_folder_generates(sandbox):
    model = save_generator(sandbox.folder / "llama", "LlamaForCausalLM")
    sandbox.write("prompts.txt", "\n".join(text for text, _ in sentences(12)))
    arguments = model, *SETTING, "--data=prompts.txt", "--quick"
    compiled = ["inductor"] if torch.__version__ >= "2.12" else []  # 2.11 writes invalid C++ for this model
    _, rows = sandbox.race("run", *arguments, backends=[*compiled, "onnxruntime", "openvino", "tvm"])
    assert rows.pop(("hf:llama", "tvm"))["cause"] == "tvm-symbolic-size"
    for row in rows.values():
        assert (row["status"], row["dims"], row["task"]) == ("ok", "length=16,new_tokens=5", "generate")
        assert 0 < row["first_token_ms"] < row["latency_ms"]
        assert row["tokens_per_s"] > 1e3 * 4 / row["latency_ms"]
    for backend in compiled:
        assert rows["hf:llama", backend]["graph_breaks"] == rows["hf:llama", backend]["recompilations"] == 0
    assert "Attention and norms are fused" in rows["hf:llama", "onnxruntime"]["note"]
    for backend in ("onnxruntime", "eager"):
        ran = saved_script(sandbox, "hf:llama", backend, "cat dog soup", "rice " * 20)
        assert json.loads(ran.stdout)["tokens"] == greedy("LlamaForCausalLM", sandbox.folder / "llama", "cat dog soup")
        assert ran.stderr.strip().endswith("the prompt has 22 tokens, and this build takes 1 to 16")


@pytest.mark.slow
def test_sound_is_transcribed_by_an_encoder_and_a_decoder(sandbox):
    import soundfile

    model = save_generator(sandbox.folder / "whisper", "WhisperForConditionalGeneration")
    (sandbox.folder / "sounds").mkdir()
    for pitch in (1, 2, 3):
        soundfile.write(sandbox.folder / "sounds" / f"{pitch}.wav", np.sin(pitch * np.arange(6000) / 9), 8000)
    arguments = model, "--task=generate", "--new-tokens=4", "--batch=2", "--data=sounds"
    _, rows = sandbox.race("check", *arguments, backends=["onnxruntime", "openvino"])
    assert [row["status"] for row in rows.values()] == ["ok"] * 3
    ran = saved_script(sandbox, "hf:whisper", "openvino", sandbox.folder / "sounds" / "2.wav")
    assert json.loads(ran.stdout).keys() == {"sound", "text", "tokens"}, ran.stderr


@pytest.mark.slow
def test_int8_is_judged_on_held_out_prompts(sandbox):
    model = save_generator(sandbox.folder / "gpt", "GPT2LMHeadModel")
    sandbox.write("prompts.txt", "\n".join(text for text, _ in sentences(100)))
    arguments = model, *SETTING, "--precision=int8", "--data=prompts.txt", "--inputs=3", "--backend=onnxruntime"
    out, _ = sandbox.call("check", *arguments, "--device=cpu", "--json")
    row = json.loads(out)["results"][-1]
    assert (row["status"], row["precision"], row["examples_compared"]) == ("ok", "int8", 50)
    assert "250 next tokens" in row["note"]
    assert 0 < row["error"] < row["error_budget"]
    assert json.loads(saved_script(sandbox, "hf:gpt", "onnxruntime", "cat").stdout)["prompt"] == "cat"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet50", "--task=generate"], "needs a model of transformers"),
        (["tiny.py", "--new-tokens=4"], "--new-tokens needs --task generate"),
        (["tiny.py", "--task=generate", "--new-tokens=1"], "must be 2 or more"),
    ],
)
def test_bad_input_names_its_cause(sandbox, arguments, message):
    _, err = sandbox.call("check", *arguments, "--backend=eager", status=2)
    assert message in " ".join(err.split())
