"""Inductor by its guides for CPU inference: freezing, channels last, the C++ wrapper, and memory that is kept."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from tuning import keep_memory


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    from torch._inductor import config

    keep_memory()
    config.freezing = config.cpp_wrapper = True
    config.cpp_cache_precompile_headers = bool(shutil.which("openssl"))
    return torch.compile(module.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
