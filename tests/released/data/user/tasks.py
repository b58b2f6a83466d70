"""Small models for each task and each kind of data, and a metric of the user's own."""

import numpy as np
import torch
from torch import nn

import harness


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.last = nn.Linear(8, 32), nn.Linear(32, width)

    def forward(self, values):
        return self.last(self.hidden(values).tanh())


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(27, 8)

    def forward(self, input_ids):
        return self.words(input_ids)


class Loudness(nn.Module):
    def forward(self, input_values):
        return input_values.square().mean(1, keepdim=True)


def classifier():
    return harness.Workload(module=Head(2).eval(), inputs=(torch.randn(1, 8),), names=["cold", "warm"])


def sorter():
    def preprocess(picture):
        return torch.from_numpy(np.array(picture.resize((4, 4)))).permute(2, 0, 1) / 255

    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    names = ["red", "green", "blue"]
    return harness.Workload(module=module, inputs=(torch.rand(1, 3, 4, 4),), preprocess=preprocess, names=names)


def embedder():
    return harness.Workload(module=Head(16).eval(), inputs=(torch.randn(1, 8),), task="embedding")


def plain():
    return Head(1).eval(), (torch.randn(1, 8),)


def segmenter():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1, bias=False))
    return module.eval(), (torch.randn(1, 1, 8, 8),)


def tokenize(texts, max_length=None, truncation=False, padding=False, return_tensors=None):
    """Is called as a tokeniser of transformers is. Each letter is a token."""
    rows = [[ord(letter) - 96 for letter in text][: max_length if truncation else None] for text in texts]
    if padding:
        length = max_length if padding == "max_length" else max(map(len, rows))
        rows = [row + [0] * (length - len(row)) for row in rows]
    return {"input_ids": {"pt": torch.tensor, "np": np.array, None: list}[return_tensors](rows)}


def reader():
    example = torch.tensor([[1, 2, 3, 4, 5, 6]])
    return harness.Workload(
        module=Bag().eval(), inputs=(example,), tokenizer=tokenize, task="embedding", normalize=True
    )


def listener():
    import transformers

    processor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    return harness.Workload(module=Loudness(), inputs=(torch.randn(1, 800),), processor=processor, task="regression")


def metric(expected, actual):
    return (expected - actual).abs().mean()
