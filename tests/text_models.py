"""Small models of text, made from a config and a word list, so that nothing is downloaded."""

import random

import torch

TOPICS = {
    "pets": ["cat", "dog", "fur", "paw", "tail"],
    "food": ["soup", "rice", "salt", "bread", "oven"],
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "café", ",", *TOPICS["pets"], *TOPICS["food"]]


def sentences(count):
    """Return pairs of a text and its topic."""
    draw = random.Random(0)
    topics = [list(TOPICS)[number // 2 % 2] for number in range(count)]
    return [(" ".join(draw.choices(TOPICS[topic], k=draw.randint(3, 12))), topic) for topic in topics]


def save_bert(folder, kind="BertModel"):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=64, id2label=dict(enumerate(TOPICS)), **sizes
    )
    model = getattr(transformers, kind)(config)
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # so that the words matter more than their places
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(WORDS)}).save_pretrained(folder)
    return f"hf:{folder}"


def generator(kind):
    """A tiny model of transformers that generates."""
    import transformers

    torch.manual_seed(0)
    common = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 4}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"head_dim": 16, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.2}
    halves = {"d_model": 32, "decoder_start_token_id": 2, "init_std": 0.2}
    for half in ("encoder", "decoder"):
        halves |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
    configs = {
        "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.2},
        "LlamaForCausalLM": sizes,
        "MistralForCausalLM": sizes | {"sliding_window": 4},
        "MambaForCausalLM": {"hidden_size": 16, "num_hidden_layers": 1},
        "T5ForConditionalGeneration": {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 32,
            "num_layers": 1,
            "decoder_start_token_id": 0,
        },
        "BartForConditionalGeneration": halves | {"max_position_embeddings": 64, "forced_eos_token_id": None},
        "WhisperForConditionalGeneration": halves | {"max_source_positions": 50, "begin_suppress_tokens": None},
    }
    network = getattr(transformers, kind)
    return network(network.config_class(**common, **configs[kind])).eval()


def save_generator(folder, kind):
    import transformers

    generator(kind).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(WORDS)}).save_pretrained(folder)
    if kind.startswith("Whisper"):
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return f"hf:{folder}"
