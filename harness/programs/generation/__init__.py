"""Text generation with a model from transformers. A timed call is a prefill, and then a step for each further token."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.model_spec import DEFAULT_NEW_TOKENS, GENERATE, NEW_TOKENS, SPEECH, ModelSpec
from harness.programs.kind import Kind


def _complete_spec(spec: ModelSpec) -> ModelSpec:
    if spec.task == GENERATE:
        if spec.origin not in ("hf", "script", "live"):
            raise BadInput(f"--task {GENERATE} needs a model of transformers, as hf:NAME or from a FILE.py")
        spec = replace(spec, dims={NEW_TOKENS: DEFAULT_NEW_TOKENS} | spec.dims)
    if spec.dims.get(NEW_TOKENS) == 1:
        raise BadInput("--new-tokens must be 2 or more, since the first token comes from the prefill alone")
    return spec


def _token_rates(phases_ms: Sequence[float], shapes: Shapes) -> dict[str, float]:
    """Return the time to the first token, and the rate of the later tokens. The last input holds the new tokens."""
    prefill_ms, steps_ms = phases_ms
    batch, new_tokens = shapes[-1]
    return {"first_token_ms": prefill_ms, "tokens_per_s": 1e3 * batch * (new_tokens - 1) / steps_ms}


KIND = Kind(
    name="generation",
    program="harness.programs.generation.program:Generation",
    applies=lambda spec: spec.task == GENERATE,
    complete_spec=_complete_spec,
    own_axes={NEW_TOKENS: f"--new-tokens needs --task {GENERATE}"},
    tasks={
        GENERATE: "harness.programs.generation.task:NextTokens",
        SPEECH: "harness.programs.generation.transcripts:Transcripts",
    },
    is_chained=True,
    phase_fields=_token_rates,
    has_one_export=False,
    refusals={
        verb: f"{verb} searches one forward pass, and a call of this model is a whole generation"
        for verb in ("explain", "tune")
    },
)
