"""Tests of generation, with tiny models that are built from a config."""

import numpy as np
import pytest
import torch

from harness import Backend, Settings, Workload
from harness.backends import registry
from harness.backends.pytorch import TorchRunnable
from harness.core.backend import Runnable
from harness.core.errors import BadInput
from harness.core.model_spec import ModelSpec
from harness.models.load_context import LoadContext
from harness.programs.generation import conversion, decoding, graphs, prompts
from harness.programs.generation.program import Generation
from harness.programs.generation.task import NextTokens
from harness.verify.reference.stored import Reference
from tests.text_models import WORDS, generator

LENGTH, NEW = 10, 6
CAUSAL = ["GPT2LMHeadModel", "LlamaForCausalLM", "MistralForCausalLM"]
ARCHITECTURES = [*CAUSAL, "T5ForConditionalGeneration", "BartForConditionalGeneration"]


def generating(architecture, padding=0, new=NEW, **prompt):
    ids = torch.randint(5, len(WORDS), (2, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, slice(padding) if architecture in CAUSAL else slice(LENGTH - padding, None)] = 0
    workload = Workload(
        module=generator(architecture), inputs=(), kwargs=prompt or {"input_ids": ids, "attention_mask": mask}
    )
    return conversion.generating(workload, LoadContext(ModelSpec("net", dims={"new_tokens": new})))


def verdict(backends_for, workload, backend, **options):
    return backends_for(workload, task="generate", **options)(backend).verify().verdict


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_tokens_are_those_of_transformers_and_eager_is_right(backends_for, architecture):
    workload = generating(architecture, padding=3)
    *prompt, _ = workload.kwargs.values()
    expected = workload.module.network.generate(
        prompt[0], attention_mask=prompt[1], max_new_tokens=NEW, do_sample=False, eos_token_id=None
    )
    assert prompts.with_own_tokens(workload).kwargs["new_tokens"].tolist() == expected[:, -NEW:].tolist()
    assert verdict(backends_for, workload, registry.create("eager")).status == "ok"


@pytest.mark.parametrize("length", [2, 4, 8, 12])
def test_a_prompt_of_any_length_is_verified_with_masks_of_zeros_and_ones(backends_for, tmp_path, length):
    ids = torch.arange(5, 5 + length)[None]
    workload = generating("GPT2LMHeadModel", input_ids=ids, attention_mask=torch.ones_like(ids))
    result = verdict(backends_for, workload, registry.create("eager"))
    assert result.status == "ok", result.reason
    reference = Reference.read(tmp_path)
    masks = (reference.inputs(index)[1] for index in range(len(reference.descriptions)))
    assert {value for mask in masks for value in mask.flatten().tolist()} == {0, 1}


@pytest.mark.parametrize("precision", ["bf16", "amp"])
def test_a_reduced_precision_is_right(backends_for, precision):
    result = verdict(backends_for, generating("LlamaForCausalLM"), registry.create("eager"), precision=precision)
    assert result.status == "ok", result.reason


class Faulty(Backend):
    """A backend that runs each graph by calling `plant(module, inputs)`, which returns the graph's outputs."""

    version = None

    def __init__(self, plant):
        self.plant = plant

    def load(self, source, settings, folder):
        return TorchRunnable(lambda *inputs: self.plant(source.module, inputs), settings, torch.no_grad)


def cache_not_updated(module, inputs):
    logits, *state = module(*inputs)
    if isinstance(module, graphs.DecodeStep):
        for tensor in (tensor for tensor in state if tensor.ndim == 4):
            tensor[:, :, -1] = tensor[:, :, -2]
    return logits, *state


def changing(name, change, stage=torch.nn.Module):
    def plant(module, inputs):
        def hook(_, args, kwargs):
            return args, kwargs | ({name: change(kwargs[name])} if isinstance(module, stage) else {})

        with module.generator.network.register_forward_pre_hook(hook, with_kwargs=True):
            return module(*inputs)

    return plant


def padding_of_the_first(mask):
    return mask[:1].expand_as(mask)


@pytest.mark.parametrize(
    ("architecture", "plant", "place"),
    [
        *(
            (architecture, cache_not_updated, "[:, 2:6, :]")
            for architecture in ("GPT2LMHeadModel", "T5ForConditionalGeneration")
        ),
        *(
            (architecture, changing("position_ids", lambda ids: ids + 1, graphs.DecodeStep), "[:, 1:6, :]")
            for architecture in CAUSAL[:2]
        ),
        ("GPT2LMHeadModel", changing("attention_mask", torch.ones_like), "generated input"),
        ("LlamaForCausalLM", changing("attention_mask", torch.ones_like, graphs.DecodeStep), "1:6"),
        ("LlamaForCausalLM", changing("attention_mask", padding_of_the_first), "all in [1, "),
        ("T5ForConditionalGeneration", changing("attention_mask", torch.ones_like, graphs.DecodeStep), "1:6"),
    ],
)
def test_a_planted_fault_is_found_at_its_steps(backends_for, architecture, plant, place):
    result = verdict(backends_for, generating(architecture), Faulty(plant))
    assert result.status == "wrong"
    assert place in result.reason


def test_a_runnable_that_reuses_its_buffers_generates_with_a_copied_cache(backends_for):
    class Reusing(Runnable):
        def __init__(self, module):
            self.module, self.result = module, ()

        def bind(self, inputs, kwargs):
            self.inputs = inputs

        @torch.no_grad()
        def __call__(self):
            for old in self.result:
                old.zero_()
            self.result = self.module(*self.inputs)

        def outputs(self):
            return self.result

        def effective(self):
            return {}

    class Plain(Backend):
        version = None

        def load(self, source, settings, folder):
            return Reusing(source.module)

    result = verdict(backends_for, generating("T5ForConditionalGeneration"), Plain())
    assert (result.status, result.notes[0].text) == ("ok", "For the step: Its cache is copied each time.")


def test_a_call_is_one_prefill_and_then_steps_of_one_token_on_the_same_cache(tmp_path):
    calls = []
    workload = generating("GPT2LMHeadModel")

    def record(module, inputs):
        calls.append((type(module), inputs, outputs := module(*inputs)))
        return outputs

    loaded = Generation.wrap(Faulty(record)).load(workload, Settings(device="cpu", threads=1), tmp_path)
    loaded.bind((), workload.kwargs)
    calls.clear()
    loaded()
    assert [graph for graph, *_ in calls] == [graphs.Prefill] + [graphs.DecodeStep] * (NEW - 1)
    assert torch.cat([inputs[0] for _, inputs, _ in calls[1:]], 1).equal(workload.kwargs["new_tokens"][:, :-1])
    assert all(calls[number][1][-1] is calls[number - 1][2][-1] for number in range(1, NEW))
    assert len(loaded.first_token_ns) == 1


def test_the_loop_takes_the_likeliest_token_unless_one_is_forced():
    def graph(inputs, state):
        return np.eye(9)[inputs[0][:, -1] + 1], state

    steps = decoding.decode(graph, graph, [np.array([[0], [3]])], [decoding.FREE, 5, decoding.FREE], decoding.Rules())
    assert [tokens.tolist() for _, tokens in steps] == [[1, 4], [5, 5], [6, 6]]


def test_the_rules_choose_among_the_first_tokens_and_suppress_later_ones():
    rules = decoding.Rules(start=[[1, 2], [0]], suppressed=[4], suppressed_first=[3])
    logits = np.arange(5.0)[None]
    assert [rules.choose(position, logits).item() for position in range(4)] == [2, 0, 2, 3]
    assert logits.tolist() == [[0, 1, 2, 3, 4]]


def test_int8_is_judged_by_tokens_and_by_distributions():
    task = NextTokens(None, None)
    logits = np.random.default_rng(0).normal(0, 2, (40, 5, 2000))

    def disagreement(actual, expected=logits):
        sides = (task.predict({"logits": values}, ()) for values in (expected, actual))
        return task.disagreement(
            ((task.stored_form(left, None), right) for left, right in zip(*sides, strict=True)), 0.1
        )

    assert disagreement(logits + 3).error.value == pytest.approx(0, abs=1e-9)
    assert disagreement(logits).doubt is None
    assert disagreement(logits).error.bounds(1)[1] == pytest.approx(1 - 0.05 ** (1 / 40))  # Each sequence counts once.
    sharper = disagreement(2 * logits)
    assert sharper.text.startswith("0.0% differ")
    assert sharper.error.value > task.error_budget
    assert "0.5108 nats" in disagreement(np.log([[[0.9, 0.1]]]), np.log([[[0.5, 0.5]]])).text
    assert disagreement(np.full_like(logits, np.nan)).error.value > task.error_budget


def test_what_cannot_generate_is_refused_with_its_cause():
    with pytest.raises(BadInput, match="Linear cannot"):
        conversion.generating(Workload(module=torch.nn.Linear(1, 1), inputs=()), LoadContext(ModelSpec("net")))
    with pytest.raises(BadInput, match="64 positions, too few for a prompt of 10 and 60 new tokens"):
        generating("GPT2LMHeadModel", new=60)
    with pytest.raises(BadInput, match="cannot generate with a cache of keys and values"):
        prompts.with_own_tokens(generating("MambaForCausalLM"))
    ids = torch.ones(1, 3, dtype=torch.long)
    with pytest.raises(BadInput, match="pad them on the left"):
        prompts.with_own_tokens(generating("GPT2LMHeadModel", input_ids=ids, attention_mask=torch.tensor([[1, 1, 0]])))
