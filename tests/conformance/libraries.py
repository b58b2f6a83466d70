"""Hold a saved folder's answers to those of the model's own library.

Each function takes `script`, which runs the folder's run.py on its arguments and returns the printed lines, and the
model's folder or name. test_tiny.py calls them on models from configs, and tests/zoo on published ones.
"""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

CLOSE = {"abs": 1e-4}


def embeddings(script, model, texts, prompt=None):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(model, device="cpu").encode(texts, prompt_name=prompt, batch_size=1)
    lines = script(*([f"--prompt={prompt}"] if prompt else []), *texts)
    np.testing.assert_allclose([line["embedding"] for line in lines], expected, atol=1e-4)


def ranking(script, model, query, passages):
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(model, device="cpu").rank(query, passages, batch_size=1)
    (line,) = script(query, *passages)
    assert line == {
        "query": query,
        "ranking": [
            {
                "index": entry["corpus_id"],
                "passage": passages[entry["corpus_id"]],
                "score": pytest.approx(entry["score"], **CLOSE),
            }
            for entry in expected
        ],
    }


def _same_classes(lines, expected):
    for line, classes in zip(lines, expected, strict=True):
        assert [entry["name"] for entry in line["classes"]] == [entry["label"] for entry in classes]
        assert [entry["score"] for entry in line["classes"]] == pytest.approx(
            [entry["score"] for entry in classes], **CLOSE
        )


def _pipeline(task, model):
    return transformers.pipeline(task, model, device="cpu", dtype=torch.float32)


def text_classes(script, model, texts, first=None):
    """With `first`, each of the texts is the second of a pair."""
    inputs = [{"text": first, "text_pair": text} for text in texts] if first else texts
    expected = _pipeline("text-classification", model)(inputs, top_k=5, truncation=True)
    _same_classes(script(*([first] if first else []), *texts), expected)


def text_scores(script, model, texts):
    expected = _pipeline("text-classification", model)(texts, truncation=True)
    assert [line["scores"] for line in script(*texts)] == [[pytest.approx(best["score"], **CLOSE)] for best in expected]


def image_classes(script, model, files):
    _same_classes(script(*files), _pipeline("image-classification", model)(list(map(str, files)), top_k=5))


def _waves(files):
    return [soundfile.read(file, dtype="float32")[0] for file in files]


def sound_classes(script, model, files):
    _same_classes(script(*files), _pipeline("audio-classification", model)(_waves(files), top_k=5))


def entities(script, model, texts):
    expected = _pipeline("token-classification", model)(texts, aggregation_strategy="first")
    assert any(expected)
    for text, line, groups in zip(texts, script(*texts), expected, strict=True):
        assert line["entities"] == [
            {
                "name": group["entity_group"],
                "text": text[group["start"] : group["end"]],
                "score": pytest.approx(group["score"], **CLOSE),
                "start": group["start"],
                "end": group["end"],
            }
            for group in groups
        ]


def answers(script, question, contexts, expected):
    """transformers 5 has no pipeline for this, so `expected` holds the start, end and score that 4.57.6's gave."""
    for context, line, (start, end, score) in zip(contexts, script(question, *contexts), expected, strict=True):
        assert (line["answer"], line["start"], line["end"]) == (context[start:end], start, end)
        assert line["score"] == pytest.approx(score, rel=1e-3)


def transcripts(script, model, files, **generating):
    options = {"generate_kwargs": {"num_beams": 1, **generating}} if generating else {}
    pipeline = _pipeline("automatic-speech-recognition", model)
    expected = [pipeline(wave, **options)["text"] for wave in _waves(files)]
    assert len(set(expected)) > 1
    assert [line["text"] for line in script(*files)] == expected


def generated(script, model, prompts, new_tokens):
    """transformers 5 has no pipeline for an encoder and a decoder of text, so `generate` stands for both."""
    is_seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    network, tokenizer = loader.from_pretrained(model), transformers.AutoTokenizer.from_pretrained(model)
    for prompt, line in zip(prompts, script(*prompts), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        tokens = network.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)[0]
        new = tokens[1 if is_seq2seq else inputs["input_ids"].shape[1] :]
        assert line["text"] == tokenizer.decode(new, skip_special_tokens=True)


def text_of_images(script, model, files, new_tokens):
    loaders = transformers.VisionEncoderDecoderModel, transformers.AutoImageProcessor, transformers.AutoTokenizer
    network, processor, tokenizer = (loader.from_pretrained(model) for loader in loaders)
    pixels = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")
    expected = tokenizer.batch_decode(network.generate(**pixels, max_new_tokens=new_tokens), skip_special_tokens=True)
    assert len(set(expected)) > 1
    assert [line["text"] for line in script(*files)] == expected


def image_embeddings(script, model, files):
    expected = _pipeline("image-feature-extraction", model)(list(map(str, files)), pool=True)
    np.testing.assert_allclose([[line["embedding"]] for line in script(*files)], expected, atol=1e-3)


def detections(script, model, files, size, pixels, score):
    """The pipeline is given the build's `size`. Corners must agree to so many `pixels`, and scores to `score`."""
    pipeline = _pipeline("object-detection", model)
    pipeline.image_processor.size = type(pipeline.image_processor.size)(max_height=size[0], max_width=size[1])
    for file, line in zip(files, script(*files), strict=True):
        expected = sorted(pipeline(str(file)), key=lambda found: (found["label"], found["box"]["xmin"]))
        found = sorted(line["detections"], key=lambda found: (found["name"], found["box"][0]))
        assert expected and [box["name"] for box in found] == [box["label"] for box in expected]
        assert [box["score"] for box in found] == pytest.approx([box["score"] for box in expected], abs=score)
        corners = np.clip([[*box["box"].values()] for box in expected], 0, 2 * Image.open(file).size)  # as ours are
        np.testing.assert_allclose([box["box"] for box in found], corners, atol=pixels)
