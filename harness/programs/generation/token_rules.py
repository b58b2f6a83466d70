"""Read from a model's generation config which tokens `generate` forces and suppresses."""

from typing import Any

from harness.programs.generation.decoding import Rules

# The settings that make `generate` choose other tokens than greedy decoding does, each with the value that does not.
_NOT_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "return_timestamps": False,
}


def _language_token(config: Any, language: str) -> int:
    """Return the token of a language, which the config may give by its name, its code or its token."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
    if (token := getattr(config, "lang_to_id", {}).get(f"<|{code}|>")) is None:
        raise ValueError(f"its generation config has no token for its language, {language!r}")
    return int(token)


def _whisper_start(network: Any) -> list[list[int]]:
    """Return the choices for Whisper's language, its task, and the token that turns timestamps off."""
    config = network.generation_config
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    start: list[list[int]] = [[]]
    if language or task:
        start = [[_language_token(config, language)] if language else []]
        if hasattr(config, "task_to_id"):
            start.append([config.task_to_id[task or "transcribe"]])
    elif forced := getattr(config, "forced_decoder_ids", None) or getattr(network.config, "forced_decoder_ids", None):
        start = [[] if token is None else [token] for _, token in forced]
    start[0] = start[0] or sorted(getattr(config, "lang_to_id", {}).values())  # The model then detects the language.
    if (no_timestamps := getattr(config, "no_timestamps_token_id", None)) is not None and start[-1] != [no_timestamps]:
        start.append([no_timestamps])
    return [choices for choices in start if choices]


def of(network: Any) -> Rules:
    config = network.generation_config
    start = []
    if hasattr(network, "detect_language"):
        start = _whisper_start(network)
    elif network.config.is_encoder_decoder and config.forced_bos_token_id is not None:
        start = [[config.forced_bos_token_id]]
    vocabulary = network.config.get_text_config(decoder=True).vocab_size
    lists = config.suppress_tokens, config.begin_suppress_tokens
    suppressed, suppressed_first = ([token for token in tokens or () if token < vocabulary] for tokens in lists)
    return Rules(start, suppressed, suppressed_first)


def left_out(network: Any) -> list[str]:
    """Return the names of the settings of the model's generation config that greedy decoding does not apply."""
    config = network.generation_config
    return [name for name, neutral in _NOT_GREEDY.items() if getattr(config, name, None) not in (None, neutral)]
