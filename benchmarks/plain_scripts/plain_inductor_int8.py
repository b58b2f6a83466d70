"""torchao's int8 by its guide for x86, through Inductor with freezing and the C++ wrapper."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from tuning import keep_memory, quantised


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    from torch._inductor import config

    keep_memory()
    config.freezing = config.cpp_wrapper = True
    config.cpp_cache_precompile_headers = bool(shutil.which("openssl"))
    return torch.compile(quantised(module, example_inputs))
