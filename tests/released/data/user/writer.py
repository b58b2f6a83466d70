"""A tiny causal model of transformers, with its prompt as the example."""

import torch
import transformers


def build():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=17, pad_token_id=0, bos_token_id=2, eos_token_id=4, **sizes)
    prompt = torch.randint(5, 17, (1, 12))
    return transformers.GPT2LMHeadModel(config).eval(), {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
