"""Which outputs count, and that each of them must depend on the input."""

import copy
from collections import namedtuple
from dataclasses import replace
from functools import partial

import onnx
import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends.export import locations
from harness.backends.inductor import runtime as inductor
from harness.core.errors import BadInput
from harness.core.job import Job, OutputInfo
from harness.core.model_spec import ModelSpec
from harness.core.protocol import Export
from harness.models.inputs import wrapper_path
from harness.programs import registry as programs
from harness.runner.options import schema
from harness.worker import load_model
from harness.worker.service import Service


class Heads(nn.Module):
    """A trunk with two heads. `finish` makes the model's output from the input and the results of both heads."""

    def __init__(self, finish=lambda x, logits, boxes: {"logits": logits, "boxes": boxes}):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.classes, self.places = nn.Linear(16, 16), nn.Linear(16, 3), nn.Linear(16, 4)
        self.finish = finish
        self.eval()

    def forward(self, x):
        features = self.trunk(x)
        return self.finish(x, self.classes(features), self.places(features))


def workload_of(module, **fields):
    return Workload(module=module, inputs=(torch.randn(4, 16, generator=torch.Generator().manual_seed(1)),), **fields)


def scaled(layer, factor):
    """Return a backend that multiplies the weights of this layer by the factor."""

    def compile(module):
        broken = copy.deepcopy(module)
        broken.get_submodule(layer).weight.data *= factor
        return broken

    return compile


def verdict_of(load_backend, backend=lambda module: module):
    return load_backend(backend).verify().verdict


@pytest.fixture
def load(tmp_path_factory, monkeypatch):
    """Return a function that runs the load stage on a workload, and returns the job and the stage's reply."""

    def load(workload, shared_with=None, onnx_files=(), **spec):
        if workload:
            monkeypatch.setattr("harness.programs.loading.load", lambda _: workload)
        settings = Settings(device="cpu", threads=torch.get_num_threads(), precision="fp32")
        job = Job(
            ModelSpec(**{"name": "net", "origin": "script"} | spec), settings, tmp_path_factory.mktemp("job"), False
        )
        info = load_model.load(job, shared_with, onnx_files)
        return replace(job, program=info.program), info

    return load


# Choosing outputs by name


@pytest.mark.parametrize("value", ["boxes, logits", ["boxes", "logits"], ("boxes,logits", "boxes")])
def test_outputs_are_a_list_or_a_text_with_commas(value):
    assert schema.OPTIONS["outputs"].from_argument(value) == ("boxes", "logits")


@pytest.mark.parametrize("value", ["", "logits,", [0], [], True])
def test_outputs_must_be_names(value):
    with pytest.raises(BadInput, match="is not NAME"):
        schema.OPTIONS["outputs"].from_argument(value)


def test_a_share_of_1_without_a_percent_sign_is_refused_as_ambiguous():
    assert schema.OPTIONS["tolerance"].from_argument("100%") == 1
    with pytest.raises(BadInput, match="could mean 1% or 100%"):
        schema.OPTIONS["tolerance"].from_argument("1")


Record = namedtuple("Record", ["logits", "levels", "levels_aux"])


@pytest.mark.parametrize(
    ("names", "counted"),
    [
        (("logits",), ["logits"]),
        (("levels_1", "logits"), ["logits", "levels_1"]),
        (("levels",), ["levels_0", "levels_1"]),
        (("output[2]",), ["levels_aux"]),
        (("all",), ["logits", "levels_0", "levels_1", "levels_aux"]),
    ],
)
def test_an_output_is_named_by_its_name_its_path_or_its_container(load, names, counted):
    module = Heads(lambda x, logits, boxes: Record(logits, [boxes, 2 * boxes], 3 * boxes))
    scope = load(workload_of(module), outputs=names)[1].scope
    assert scope.outputs == counted
    assert sorted(scope.outputs + scope.dropped_outputs) == ["levels_0", "levels_1", "levels_aux", "logits"]


def test_an_unknown_name_is_refused_with_the_models_names(load):
    with pytest.raises(BadInput, match="no output called 'box': its outputs are logits, boxes; did you mean 'boxes'"):
        load(workload_of(Heads()), outputs=("box",))


def test_a_workload_may_name_its_outputs_and_the_option_overrides_it(load):
    assert load(workload_of(Heads(), outputs=["boxes"]))[1].scope.outputs == ["boxes"]
    assert load(workload_of(Heads(), outputs=["boxes"]), outputs=("all",))[1].scope.outputs == ["logits", "boxes"]
    with pytest.raises(BadInput, match="must be a list of names"):
        load(workload_of(Heads(), outputs="boxes"))


def test_only_the_outputs_that_count_are_judged(backends_for):
    load_backend = backends_for(workload_of(Heads()), outputs=("boxes",))
    assert verdict_of(load_backend, scaled("classes", -1)).status == "ok"
    assert verdict_of(load_backend, scaled("places", 1.01)).status == "wrong"


@pytest.mark.parametrize(
    "backend", [lambda module: module.forward, lambda module: lambda x: [*module.forward(x).values()]]
)
def test_a_backend_may_still_return_a_dropped_output(backends_for, backend):
    assert verdict_of(backends_for(workload_of(Heads()), outputs=("boxes",)), backend).status == "ok"


def exported(job, folder, **fields):
    Service(lambda stage: None).answer(Export(job=job, folder=folder, form="onnx", dynamic_int8=False, **fields))
    return onnx.load(folder / "model.onnx").graph


def test_a_dropped_output_is_not_exported_and_the_modules_keep_their_names(load, tmp_path):
    job, _ = load(workload_of(Heads()), outputs=("boxes",))
    graph = exported(job, tmp_path)
    wrappers = programs.program_of(job).wrappers_in_export(wrapper_path(programs.program_of(job).workload().module))
    assert [module for module, _ in locations.onnx_locations(graph, wrappers)] == ["trunk", "places"]
    assert len(graph.output) == 1


@torch.no_grad()
def test_torch_compile_gets_a_graph_without_the_dropped_output(load, monkeypatch):
    def count_outputs(graph, example):
        counts.append(len(graph.graph.output_node().args[0]))
        return graph

    counts = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count_outputs))
    workload = programs.program_of(load(workload_of(Heads()), outputs=("boxes",))[0]).workload()
    assert inductor.compiled(workload.module, None)(*workload.inputs)["logits"] is None
    assert counts == [1]


def test_a_torchscript_module_can_drop_an_output(load, tmp_path):
    workload = workload_of(Heads(lambda x, logits, boxes: (logits, boxes)))
    torch.jit.trace(workload.module, workload.inputs).save(file := tmp_path / "net.pt")
    job, info = load(None, origin="torchscript", file=str(file), outputs=("output_1",))
    module = programs.program_of(job).workload().module
    assert module(*workload.inputs)[0] is None
    assert (wrapper_path(module), info.has_torchscript) == (["network"], True)


# Outputs that a task never reads


def boxes_of(output, score=0.5):
    scores = output["logits"].sigmoid().amax(1)
    if not (kept := scores > score).any():
        return [{"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0)}]
    found = {"boxes": output["boxes"][kept], "scores": scores[kept], "labels": output["logits"].argmax(1)[kept]}
    return [found | ({} if output.get("masks") is None else {"masks": output["masks"][kept]})]


def detector(postprocess=boxes_of):
    module = Heads(lambda x, logits, boxes: {"logits": logits, "hidden": 2 * x, "boxes": boxes, "masks": 3 * x})
    return workload_of(module, postprocess=postprocess)


@pytest.mark.parametrize(
    ("workload", "dropped"),
    [
        (workload_of(Heads()), []),
        (workload_of(Heads(), names=list("abc")), ["boxes"]),
        (workload_of(Heads(), task="embedding"), []),
        (workload_of(Heads(lambda x, logits, boxes: (logits, boxes.sum(1))), task="embedding"), ["output_1"]),
        (workload_of(Heads(), task=lambda expected, got: (expected["boxes"] - got["boxes"]).abs().max()), ["logits"]),
        (workload_of(Heads(), task=lambda expected, got: sum((expected[k] - got[k]).sum() for k in got)), []),
        (detector(), ["hidden"]),
        (detector(lambda output, score=1.0: boxes_of(output, score)), ["hidden"]),
        (detector(lambda output: boxes_of(output, 1.0)), []),
        (replace(detector(), task="regression"), ["hidden"]),
        (workload_of(Heads(lambda x, logits, boxes: boxes_of({"logits": logits, "boxes": boxes, "masks": x}))), []),
    ],
)
def test_a_task_drops_the_outputs_that_it_never_reads_and_says_so(load, workload, dropped):
    _, info = load(workload)
    assert info.scope.dropped_outputs == dropped
    assert [
        name for name in dropped for note in info.notes if name in note.text and "--outputs all" in note.text
    ] == dropped
    assert load(workload, outputs=("all",))[1].scope.dropped_outputs == []


def test_jobs_that_share_a_build_drop_the_same_outputs(load):
    job, _ = load(detector())
    finds_nothing = detector(lambda output: boxes_of(output, 1.0))
    assert load(finds_nothing, shared_with=job.folder)[1].scope.dropped_outputs == ["hidden"]


def test_an_output_that_the_postprocess_needs_cannot_be_dropped(load):
    with pytest.raises(
        BadInput, match="its postprocess needs more outputs than were named, and fails without hidden, boxes"
    ):
        load(detector(), outputs=("logits",))


def test_a_named_output_that_the_users_metric_ignores_is_judged_by_its_values(backends_for):
    module = Heads(lambda x, logits, boxes: {"logits": logits, "boxes": boxes, "lost": (x + 1000) - 1000})
    workload = workload_of(module, task=lambda expected, got: (expected["logits"] - got["logits"]).abs().mean())
    assert (
        verdict_of(backends_for(workload, precision="bf16", outputs=("all",)), scaled("network.places", -1)).status
        == "wrong"
    )


# Dependence on the input


def with_dead_head(factor, finish=lambda x, logits, boxes: {"logits": logits, "boxes": boxes}):
    module = Heads(finish)
    module.places.weight.data *= factor
    module.places.bias.data = torch.tensor([1.0, 2.0, 4.0, 3.0])
    return workload_of(module)


@pytest.mark.parametrize(
    ("factor", "words"),
    [(0, "the same for every valid input"), (1e-8, "the same for every"), (1e-4, "changed by at most")],
)
def test_an_output_that_hardly_depends_on_the_input_is_unverified_by_name(backends_for, factor, words):
    verdict = verdict_of(backends_for(with_dead_head(factor)))
    assert verdict.status == "unverified"
    assert all(part in verdict.reason for part in ("output['boxes']", words, "--weights synthetic", "--outputs logits"))
    assert verdict_of(backends_for(with_dead_head(factor), outputs=("logits",))).status == "ok"


@pytest.mark.parametrize("exponent", range(-8, 0))
def test_a_fault_in_the_varying_part_of_an_output_is_never_ok(backends_for, exponent):
    load_backend = backends_for(with_dead_head(10.0**exponent))
    assert verdict_of(load_backend, scaled("places", 1.03)).status != "ok"
    assert verdict_of(load_backend).status in (("ok",) if exponent > -4 else ("ok", "unverified"))


def test_a_constant_output_beside_those_that_a_task_judges_is_unverified(backends_for):
    workload = with_dead_head(0, lambda x, logits, boxes: (logits, boxes, (x + 1000) - 1000))
    workload = replace(workload, task="regression")
    verdict = verdict_of(backends_for(workload, precision="bf16", outputs=("all",)))
    assert (verdict.status, "output[1] hardly depends" in verdict.reason) == ("unverified", True)


def written_in_place(x, logits, boxes):
    buffer = x.new_zeros(2, *boxes.shape)
    view = buffer[1]
    buffer[1].copy_(boxes)
    return logits, view


@pytest.mark.parametrize(
    "finish",
    [
        lambda x, logits, boxes: (logits, boxes.argmax(1)),
        lambda x, logits, boxes: (logits, (boxes - 1000).relu()),
        lambda x, logits, boxes: (logits, (logits - 1000).relu()),
        written_in_place,
    ],
)
def test_a_constant_that_hides_part_of_the_model_is_unverified(backends_for, finish):
    verdict = verdict_of(backends_for(with_dead_head(1e-9, finish)))
    assert (verdict.status, "output[1] was the same" in verdict.reason) == ("unverified", True)


def by_design(x, logits, boxes):
    return {
        "logits": logits,
        "size": torch.tensor(x.shape),
        "length": len(x),
        "anchors": torch.arange(x.shape[1]).to(x) + 0.5,
        "weights": torch.ones_like(logits) / 3,
        "mask": x.isfinite(),
        "float_mask": (x != 12345).float() * -1e9,
        "count": (logits > -1e9).sum(),
        "loss": boxes.sum() * 0,
    }


def test_outputs_that_are_constant_by_design_keep_their_ok(backends_for):
    load_backend = backends_for(workload_of(Heads(by_design)))
    assert verdict_of(load_backend).status == "ok"
    assert verdict_of(load_backend, lambda module: lambda x: module(x) | {"anchors": x[0] * 0}).status == "wrong"


# Outputs that eager computes inexactly


class Neighbours(nn.Module):
    """Groups the points nearest to each of the first few points. Each of those is among its own neighbours."""

    def __init__(self, distances):
        super().__init__()
        torch.manual_seed(0)
        self.distances, self.local, self.head = distances, nn.Linear(4, 16), nn.Linear(16, 5)
        self.eval()

    def forward(self, points):
        distance, index = self.distances(points[:8], points).topk(6, largest=False)
        groups = torch.cat([points[index] - points[:8, None], distance[..., None]], -1)
        return self.head(self.local(groups).relu().amax(1))


def on_points(distances, offset=0):
    points = offset + torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    return Workload(module=Neighbours(distances), inputs=(points,))


def test_an_honest_cdist_is_ok_and_a_fault_behind_it_is_wrong(backends_for):
    def exactly(module):
        module.distances = lambda first, second: (first[:, None] - second).norm(dim=-1)
        return module

    load_backend = backends_for(on_points(torch.cdist))
    backends = [lambda module: module, exactly, scaled("head", 1.005)]
    assert [verdict_of(load_backend, backend).status for backend in backends] == ["ok", "ok", "wrong"]


def by_hand(first, second):
    return (first.square().sum(1)[:, None] + second.square().sum(1) - 2 * first @ second.T).clamp(min=0).sqrt()


@pytest.mark.parametrize(
    ("workload", "operator"), [(on_points(by_hand), "sqrt"), (on_points(torch.cdist, 30), "cdist")]
)
def test_the_operator_that_makes_eager_inexact_is_named(backends_for, workload, operator):
    verdict = verdict_of(backends_for(workload))
    assert verdict.status == "unverified"
    assert (
        f"on output that agreement would prove little, and its error grows most in the operator {operator};"
        in verdict.reason
    )


# ONNX files


def onnx_file(module, path, names):
    torch.onnx.export(module, (torch.randn(4, 16),), path, input_names=["x"], output_names=names, dynamo=False)
    return str(path)


def test_an_onnx_model_loses_the_nodes_of_a_dropped_output(load, tmp_path):
    file = onnx_file(Heads(), tmp_path / "net.onnx", ["logits", "boxes"])
    job, info = load(None, origin="onnx", file=file, outputs=("boxes",))
    graph = exported(job, tmp_path)
    assert (info.scope.outputs, [output.name for output in graph.output]) == (["boxes"], ["boxes"])
    assert {tensor.name.partition(".")[0] for tensor in graph.initializer} == {"trunk", "places"}


@pytest.mark.parametrize(("outputs", "status"), [(None, "unverified"), (("logits", "size", "mask"), "ok")])
def test_each_output_of_an_onnx_model_must_depend_on_the_input(backends_for, load, tmp_path, outputs, status):
    module = with_dead_head(0, lambda x, logits, boxes: (boxes, logits, torch.tensor(x.shape), logits > -1e9)).module
    file = onnx_file(module, tmp_path / "net.onnx", ["boxes", "logits", "size", "mask"])
    workload = programs.program_of(load(None, origin="onnx", file=file)[0]).workload()
    verdict = verdict_of(backends_for(workload, origin="onnx", file=file, outputs=outputs), "onnxruntime")
    assert verdict.status == status
    assert status == "ok" or ("--outputs logits,size,mask" in verdict.reason and "--weights" not in verdict.reason)


@pytest.mark.parametrize(
    ("in_file", "counted", "matched"),
    [
        ({"logits": 3, "bbox": 4}, "logits boxes masks", {"logits": 0, "bbox": 1}),
        ({"b": 4, "a": 3, "c": 4}, "logits boxes masks", {"a": 0, "b": 1, "c": 2}),
        ({"logits": 3, "softmax": 3}, "logits boxes masks", {"logits": 0}),
        ({"a": 3, "b": 4, "c": 4}, "masks", {"c": 0}),
        ({"c": 4}, "masks", {"c": 0}),
        ({"a": 9}, "logits boxes masks", {"a": 0}),
        ({"logits": 3, "boxes": 4}, "logits masks", {"logits": 0}),
    ],
)
def test_a_files_outputs_are_matched_by_name_and_then_by_shape(in_file, counted, matched):
    from harness.backends.export import given_file

    def value(name, width):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])

    graph = onnx.helper.make_graph([], "g", [value("x", 16)], [value(*item) for item in in_file.items()])
    outputs = [
        OutputInfo(name=name, path=name, shape=[1, width], counts=name in counted.split())
        for name, width in {"logits": 3, "boxes": 4, "masks": 4}.items()
    ]
    assert given_file.match(onnx.helper.make_model(graph), ["x"], outputs).outputs == matched


# Arguments that are not tensors


def test_the_scope_and_a_note_name_the_fixed_arguments_and_publish_no_text(load):
    class Net(nn.Module):
        def forward(self, x, temperature, options, mask=None):
            return x / temperature

    arguments = torch.randn(2), 0.7, {"prompt": "for Ada", "causal": False, "sampler": Heads}
    _, info = load(Workload(module=Net().eval(), inputs=arguments, kwargs={"mask": None}))
    assert info.scope.fixed == {
        "temperature": "0.7",
        "options['prompt']": "'for Ada'",
        "options['causal']": "False",
        "options['sampler']": "<type>",
        "mask": "None",
    }
    (note,) = info.notes
    assert "temperature=0.7, options['prompt']='for Ada'" in note.text
    assert "temperature=0.7, options['prompt']=…, options['causal']=False" in note.public
