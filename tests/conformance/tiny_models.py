"""Tiny models of transformers with random weights, each of which is saved as its publisher would save it."""

import json
import random

import numpy as np
import soundfile
import torch
import transformers

from tests.text_models import TOPICS, WORDS

POSITIONS = 32
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
HALVES = {"d_model": 16, "init_std": 0.5} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
PIECES = [*WORDS, "##s", "##gy"]
TEXT_CONFIGS = {
    "Bert": SIZES,
    "MPNet": SIZES | {"max_position_embeddings": POSITIONS + 2},
    "Llama": SIZES | {"num_key_value_heads": 2},
    "GPT2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 4},
    "XLNet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "pad_token_id": 0},
    "Bart": HALVES | {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "forced_eos_token_id": None},
}


def text(words, seed=0):
    """Return a text of so many words, some of which have two tokens."""
    return " ".join(random.Random(seed).choices([*TOPICS["pets"], *TOPICS["food"], "cats", "doggy"], k=words))


def _network(architecture, **config):
    torch.manual_seed(0)
    network = getattr(transformers, architecture)
    return network(network.config_class(**config)).eval()


def of_text(folder, architecture, tokenizer=None, dtype=torch.float32, **config):
    family = next(name for name in TEXT_CONFIGS if architecture.startswith(name))
    positions = {} if family == "XLNet" else {"max_position_embeddings": POSITIONS}
    config = {"vocab_size": len(PIECES), "initializer_range": 0.5} | positions | TEXT_CONFIGS[family] | config
    _network(architecture, **config).to(dtype).save_pretrained(folder)
    options = {"model_max_length": POSITIONS} | (tokenizer or {})
    if family not in ("Bert", "XLNet"):
        options["model_input_names"] = ["input_ids", "attention_mask"]
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(PIECES)}, **options).save_pretrained(
        folder
    )
    return str(folder)


def with_steps(folder, pooling, steps=("Pooling", "Normalize"), network=None, **settings):
    """Add the files of sentence-transformers, in the form that most published models have."""
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": step if number else "",
            "type": f"sentence_transformers.models.{step}",
        }
        for number, step in enumerate(["Transformer", *steps])
    ]
    (folder / "Pooling").mkdir()
    files = {
        "modules.json": modules,
        "Pooling/config.json": {"word_embedding_dimension": 16, **pooling},
        "sentence_bert_config.json": network or {},
        "config_sentence_transformers.json": settings,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def of_images(folder, architecture, **config):
    _network(architecture, **SIZES, image_size=32, patch_size=8, initializer_range=0.5, **config).save_pretrained(
        folder
    )
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


def reader_of_images(folder):
    """Save an encoder of images with a decoder of text, as TrOCR is."""
    torch.manual_seed(0)
    encoder = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8, initializer_range=0.5)
    decoder = transformers.BertConfig(**SIZES, vocab_size=len(PIECES), initializer_range=0.5)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    network = transformers.VisionEncoderDecoderModel(config)
    network.generation_config = transformers.GenerationConfig(decoder_start_token_id=2, eos_token_id=3, pad_token_id=0)
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(PIECES)}).save_pretrained(folder)
    return str(folder)


def detector(folder):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"])
    network = _network("DetrForObjectDetection", **HALVES, backbone_config=backbone, num_queries=4, num_labels=3)
    network.class_labels_classifier.bias.data[1] = 9
    network.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)
    return str(folder)


def of_sound(folder, architecture):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFG"]
    config = SIZES | {"vocab_size": len(letters), "num_labels": 3, "initializer_range": 0.5}
    if architecture.startswith("Wav2Vec2Bert"):  # Its extractor pads to the longest recording.
        _network(architecture, **config, output_hidden_size=16).save_pretrained(folder)
        transformers.SeamlessM4TFeatureExtractor().save_pretrained(folder)
    else:
        _network(architecture, **config, conv_dim=[8] * 7, num_conv_pos_embeddings=16).save_pretrained(folder)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({letter: place for place, letter in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return str(folder)


def whisper(folder, **generation):
    """Save a Whisper that hears one second. `generation` adds to its generation config."""
    letters = list("abcdefghijkl")
    names = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    special = [f"<|{name}|>" for name in names]
    ids = {token: place for place, token in enumerate([*letters, *special])}
    end, start = ids["<|endoftext|>"], ids["<|startoftranscript|>"]
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    network = _network(
        "WhisperForConditionalGeneration", **HALVES, **tokens, vocab_size=len(ids), max_source_positions=50
    )
    network.generation_config = transformers.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={token: ids[token] for token in ("<|en|>", "<|de|>")},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        suppress_tokens=[0, 1, *range(start, len(ids))],
        begin_suppress_tokens=[2, end],
        **generation,
    )
    # Its output grows towards the end token with each position, so that every transcript ends.
    decoder = network.model.decoder
    decoder.embed_positions.weight.data += (
        torch.arange(448)[:, None].clamp(max=40) ** 3 / 60 * decoder.embed_tokens.weight.data[start]
    )
    decoder.embed_tokens.weight.data[end] = 1.5 * decoder.embed_tokens.weight.data[start]
    network.save_pretrained(folder)
    transformers.WhisperTokenizer(vocab=ids, merges=[], additional_special_tokens=special).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return str(folder)


def recordings(folder, samples):
    """Write a chirp of each of these lengths, and return the files."""
    folder.mkdir()
    for count in samples:
        soundfile.write(folder / f"{count}.wav", 0.5 * np.sin(np.arange(count) ** 2 / (count % 997 + 3) / 50), 16_000)
    return [folder / f"{count}.wav" for count in samples]
