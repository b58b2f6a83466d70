"""For each kind of model of transformers, a saved folder answers new inputs as the model's own library does."""

import json
import runpy
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from harness import BadInput
from harness.models.restoring import fresh_workload
from tests.conformance import libraries, tiny_models
from tests.conformance.tiny_models import of_text, text
from tests.saving import save_in_process

pytestmark = pytest.mark.slow

NEW_TEXTS = [text(2, seed=1), text(9, seed=2).title(), text(60, seed=3)]  # The last is longer than any model takes.
THREE_CLASSES = {"id2label": {0: "bad", 1: "fair", 2: "good"}}


@pytest.fixture
def folder(sandbox):
    """The folder for the model. Beside it are texts and pairs from the shortest to the longest that it takes."""
    sandbox.write("texts.txt", "\n".join(["cat", text(5), text(50)]))
    sandbox.write(
        "pairs.csv", "query,passage\n" + "\n".join(f"cat,{passage}" for passage in ["dog", text(5), text(50)])
    )
    return sandbox.folder / "model"


@pytest.fixture
def saved(load_job, monkeypatch, capsys):
    """Return a function that saves a model, and returns a function that runs the folder's script."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))  # The script would change this process's allocator.

    def saved(model, backend="eager", **flags):
        job, info = load_job(f"hf:{model}", **flags)
        shapes = tuple(dict.fromkeys([info.shapes, *info.data_shapes])) if info.data_shapes else ()
        path = save_in_process(replace(job, settings=replace(job.settings, shapes=shapes)), info, backend, job.folder)

        def script(*arguments):
            capsys.readouterr()
            with monkeypatch.context() as patch:
                patch.syspath_prepend(path)
                patch.setattr(sys, "argv", ["run.py", *map(str, arguments)])
                try:
                    runpy.run_path(str(path / "run.py"), run_name="__main__")
                finally:
                    for file in path.glob("*.py"):
                        sys.modules.pop(file.stem, None)
            return list(map(json.loads, capsys.readouterr().out.splitlines()))

        return script

    return saved


@pytest.mark.parametrize(
    ("architecture", "pooling", "steps"),
    [
        ("MPNetForMaskedLM", {"pooling_mode_mean_tokens": True}, ["Pooling", "Normalize"]),
        ("BertModel", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["Pooling"]),
        ("BertModel", {"pooling_mode": "max"}, ["Pooling"]),
        ("BertModel", {"pooling_mode_mean_sqrt_len_tokens": True}, ["Pooling"]),
        ("GPT2Model", {"pooling_mode_weightedmean_tokens": True}, ["Pooling"]),
        ("LlamaForCausalLM", {"pooling_mode_lasttoken": True}, ["Pooling", "Normalize"]),
    ],
)
def test_embeddings(saved, folder, architecture, pooling, steps):
    model = of_text(folder, architecture, tokenizer={"do_lower_case": False})
    tiny_models.with_steps(folder, pooling, steps, network={"max_seq_length": 20, "do_lower_case": True})
    libraries.embeddings(saved(model, data="texts.txt"), model, NEW_TEXTS)


def test_embeddings_with_prompts_and_padding(saved, folder):
    model = of_text(folder, "BertModel")
    prompts = {"query": "soup, ", "document": "oven oven, "}
    tiny_models.with_steps(folder, {"pooling_mode": "lasttoken"}, prompts=prompts, default_prompt_name="query")
    script = saved(model)
    libraries.embeddings(script, model, NEW_TEXTS)
    libraries.embeddings(script, model, NEW_TEXTS, prompt="document")


@pytest.mark.parametrize("config", [{}, {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}])
def test_ranking(saved, folder, config):
    model = of_text(folder, "BertForSequenceClassification", num_labels=1, **config)
    libraries.ranking(saved(model, data="pairs.csv"), model, "salt rice", NEW_TEXTS)


@pytest.mark.parametrize(
    ("architecture", "tokenizer", "config"),
    [
        ("BertForSequenceClassification", {}, {}),
        ("BertForSequenceClassification", {}, {"problem_type": "multi_label_classification"}),
        ("GPT2ForSequenceClassification", {"pad_token": None, "eos_token": "[SEP]"}, {}),
        ("XLNetForSequenceClassification", {"padding_side": "left"}, {}),
    ],
)
def test_text_classes_in_a_padded_batch(saved, folder, architecture, tokenizer, config):
    model = of_text(folder, architecture, tokenizer, **THREE_CLASSES, **config)
    libraries.text_classes(saved(model, batch=2), model, NEW_TEXTS)


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "BartForSequenceClassification"])
def test_classes_of_pairs(saved, folder, architecture):
    model = of_text(folder, architecture, **THREE_CLASSES)
    libraries.text_classes(saved(model, data="pairs.csv"), model, NEW_TEXTS, first="salt rice")


def test_a_score_for_a_single_text(saved, folder):
    model = of_text(folder, "BertForSequenceClassification", num_labels=1)
    libraries.text_scores(saved(model), model, NEW_TEXTS)


def test_entities(saved, folder):
    model = of_text(folder, "BertForTokenClassification", id2label={0: "O", 1: "B-PET", 2: "I-PET", 3: "B-FOOD"})
    libraries.entities(saved(model), model, NEW_TEXTS)


def test_answers_in_one_window_and_in_several(saved, folder):
    model = of_text(folder, "BertForQuestionAnswering")
    libraries.answers(saved(model), "salt rice", NEW_TEXTS, [(0, 8, 0.181528), (0, 11, 0.048765), (45, 50, 0.024054)])


@pytest.mark.parametrize(
    ("architecture", "generation"),
    [
        ("GPT2LMHeadModel", {"suppress_tokens": [7, 8, 9]}),
        ("BartForConditionalGeneration", {"forced_bos_token_id": 11, "begin_suppress_tokens": [11, 12, 13]}),
    ],
)
def test_generated_text(saved, folder, architecture, generation):
    model = of_text(folder, architecture, max_position_embeddings=128)
    config = transformers.GenerationConfig.from_pretrained(model)
    config.update(**generation, _from_model_config=False)
    config.save_pretrained(model)
    script = saved(model, task="generate", new_tokens=6, data="texts.txt")
    libraries.generated(script, model, [text(2, seed=1), text(30, seed=2)], new_tokens=6)


@pytest.fixture
def new_recordings(folder):
    tiny_models.recordings(folder.parent / "sounds", [3000, 8000, 16_000])
    return tiny_models.recordings(folder.parent / "new", [4321, 9000, 15_000])


@pytest.mark.parametrize(
    ("architecture", "backend"), [("Wav2Vec2ForCTC", "onnxruntime"), ("Wav2Vec2BertForCTC", "eager")]
)
def test_transcripts_by_ctc(saved, folder, new_recordings, architecture, backend):
    model = tiny_models.of_sound(folder, architecture)
    libraries.transcripts(saved(model, backend, data="sounds"), model, new_recordings)


@pytest.mark.parametrize(
    "generation", [{}, {"language": "german", "task": "translate"}, {"forced_decoder_ids": [[1, None], [2, 17]]}]
)
def test_whispers_transcripts(saved, folder, new_recordings, generation):
    model = tiny_models.whisper(folder, **generation)
    libraries.transcripts(saved(model, data="sounds"), model, new_recordings, max_new_tokens=20)


def test_sound_classes(saved, folder, new_recordings):
    model = tiny_models.of_sound(folder, "Wav2Vec2BertForSequenceClassification")
    libraries.sound_classes(saved(model, data="sounds"), model, new_recordings)


def test_image_classes(saved, folder, photos):
    model = tiny_models.of_images(folder, "ViTForImageClassification", num_labels=7)
    libraries.image_classes(saved(model), model, sorted(photos.glob("*/*.png")))


@pytest.mark.parametrize("architecture", ["Dinov2Model", "ViTModel"])
def test_image_embeddings(saved, folder, photos, architecture):
    model = tiny_models.of_images(folder, architecture)
    libraries.image_embeddings(saved(model), model, sorted(photos.glob("*/*.png")))


def test_text_of_images(saved, folder, photos):
    model = tiny_models.reader_of_images(folder)
    script = saved(model, task="generate", new_tokens=5)
    libraries.text_of_images(script, model, sorted(photos.glob("*/*.png")), new_tokens=5)


def test_detections(saved, folder, photos):
    model, size = tiny_models.detector(folder), (64, 64)
    squares = [photos / "812" / "astronaut.png", photos / "872" / "camera.png"]
    libraries.detections(saved(model, size="64x64"), model, squares, size, pixels=1, score=1e-4)


def test_a_head_without_a_task_is_named_and_gives_the_librarys_raw_outputs(load_job, folder):
    model = of_text(folder, "BertForMaskedLM")
    job, info = load_job(f"hf:{model}")
    assert "No task is known for BertForMaskedLM, so a saved folder gives only its raw outputs." in info.remarks
    workload = fresh_workload(job)
    expected = transformers.AutoModelForMaskedLM.from_pretrained(model)(**workload.kwargs).logits
    torch.testing.assert_close(workload.module(**workload.kwargs).logits, expected)


@pytest.mark.parametrize(
    ("pooling", "options", "message"),
    [
        ({}, {"steps": ["Pooling", "Dense"]}, "the steps Transformer, Pooling, Dense"),
        ({"pooling_mode": ["cls", "mean"]}, {}, "the pooling cls and mean"),
        ({"include_prompt": False}, {"prompts": {"query": "cat"}}, "a pooling that leaves out its prompt"),
        ({}, {"truncate_dim": 8}, "a truncate_dim"),
    ],
)
def test_a_step_that_cannot_be_served_is_refused_by_name(load_job, folder, pooling, options, message):
    model = of_text(folder, "BertModel")
    tiny_models.with_steps(folder, pooling, **options)
    with pytest.raises(BadInput, match=message):
        load_job(f"hf:{model}")


def test_a_class_that_transformers_lacks_is_refused_by_name(load_job, folder):
    model = of_text(folder, "BertModel")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["BertForOwnHead"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match="has no class BertForOwnHead"):
        load_job(f"hf:{model}")
