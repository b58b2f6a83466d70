"""Small models of text, made from a config and a word list, so that nothing is downloaded."""

import random

import torch

TOPICS = {
    "pets": ["cat", "dog", "fur", "paw", "tail"],
    "food": ["soup", "rice", "salt", "bread", "oven"],
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "café", ",", *TOPICS["pets"], *TOPICS["food"]]


def sentences(count):
    """Pairs of a text and its topic. Two of a topic follow each other, so that int8 holds out both topics."""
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
