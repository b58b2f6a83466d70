"""Explain each of a model's rows.

A correct row gets a profile. A failed or wrong row gets the party to blame (the model, the exporter or the backend),
the layer and source line at fault, the cause, a script that reproduces the fault, and its outcome with `--partial`.
A reduced precision that is not `ok` also gets the layers that it harms most.
"""

import linecache
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from harness.causes import known, reading
from harness.core.diagnosis import Diagnosis
from harness.core.errors import Failure
from harness.core.mix import MIXED_PRECISIONS
from harness.core.rows import Row
from harness.core.tuning import LayerHarm, reduced_layers
from harness.explain import model_faults, reproduction, slowness, way_out
from harness.explain.fault_reducer import Fault, FaultReducer, Subgraph
from harness.runner.host.lock import MachineLock
from harness.runner.planning.cases import Case
from harness.runner.planning.plan import LoadedPlan
from harness.runner.preparing.outcomes import Failed, Outcome, Verified
from harness.runner.preparing.recipe_search import Prepare
from harness.runner.preparing.stages import Stages
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress
from harness.runner.storing.run_writer import RunWriter
from harness.subgraphs.protocol import FindSourceLine

_MOST_HARMFUL = 8  # the number of layers that are named for a reduced precision
_SEND = "Send the reproduction to the tool's makers."
_GENERAL = "A model with a single unrelated operator shows the same fault, so no layer of yours is to blame."
_NOT_SHOWN = (
    "Neither the model nor a part of it showed the fault when built again. The fault may need many calls, the model's "
    "state, or the rest of the model's shapes."
)
_NO_SCRIPT = "There is no reproduction, since torchderby has no script that calls this backend."
_NOT_SHOWN_IN_ONE_PASS = (
    "Neither the model nor a part of it showed the fault in one forward and backward pass on the example. The fault "
    "may lie in the optimiser's update, or need a later step or another input."
)


def _with_blame(row: Row, reducer: FaultReducer) -> Row:
    """Add the party to blame, which comes from the row's known cause if that names one, and otherwise from the search.

    If the user gave a model that was already exported, a fault of the exporter counts as a fault of the model.
    """
    cause = known.causes().get(row.cause or "")
    blame = cause.blame if cause and cause.blame else reducer.blame
    if blame == "exporter" and reducer.fault.case.model.kind.is_exported:
        blame = "model"
    return replace(row, blame=blame)


def _with_place(row: Row, reducer: FaultReducer) -> Row:
    """Add the module, the operators and the source line at fault.

    If the smallest subgraph has several operators, the last operator gives the module and the line, because the earlier
    operators only prepare its inputs.
    """
    fault = reducer.fault
    subgraph = reducer.smallest
    if reducer.general:
        return row
    if fault.failure and not fault.case.backend.file and (not subgraph or subgraph.form in ("children", "module")):
        row = replace(row, source_line=reducer.call_extractor(FindSourceLine(fault.failure.trace)).line)
    if subgraph is None:
        return row
    operators = ", ".join(dict.fromkeys(part.operator for part in subgraph.parts))
    last = subgraph.parts[-1]
    return replace(row, culprit=last.module, operator=operators, source_line=row.source_line or last.source_line)


def _with_cause_of_wrong_answer(row: Row, reducer: FaultReducer) -> Row:
    """Add the known cause that matches the compiler at fault and the operators of the smallest wrong subgraph."""
    backend = reducer.fault.case.backend
    culprit = None if backend.file else backend.variant.partition(":")[0]
    what_happened = "The answer is wrong"
    if row.blame == "exporter":
        culprit = "exporter"
        what_happened = "The ONNX file itself gives a different answer from PyTorch"
    operators = " ".join(part.detail for part in reducer.smallest.parts) if reducer.smallest else ""
    for cause in known.causes().values():
        if culprit and cause.wrong_answer_from == culprit and cause.match(operators) is not None:
            return replace(row, cause=cause.id, why=cause.cause, fix=cause.fix)
    return replace(row, cause=known.UNKNOWN, why=f"{what_happened}, for a reason that is unknown.")


def _located(reducer: FaultReducer) -> Row:
    """Run the search, and return the row with its blame, its location, its cause and its fix."""
    reducer.locate()
    row = _with_place(_with_blame(reducer.fault.row, reducer), reducer)
    if reducer.fault.failure is None:
        row = _with_cause_of_wrong_answer(row, reducer)
    if reducer.smallest and row.cause == known.UNKNOWN:
        row = replace(row, fix=_SEND if reducer.general else f"Write this step with other operators. {_SEND}")
    return model_faults.with_parametrization(model_faults.with_faulty_operator(row, reducer))


def _source_text(place: str | None) -> str | None:
    """Return the text of the source line that `place` names as FILE:LINE, or None if the line cannot be read."""
    file, _, number = (place or "").rpartition(":")
    if not number.isdigit():
        return None
    return linecache.getline(file, int(number)).strip()[:200] or None


def _reproduce(reducer: FaultReducer, subgraph: Subgraph, store: RunWriter, packages: list[str]) -> str | None:
    """Store a reproduction and return None, or return a message that says why there is no reproduction.

    A kind that locates its faults has written the script already, which needs these `packages`.
    """
    case = reducer.fault.case
    manifest = store.run.manifest
    if (tool := reproduction.tool_of(case, subgraph)) is None:
        return _NO_SCRIPT
    row = store.row(case)
    if case.model.kind.locates_faults:
        tool = replace(tool, packages=[*tool.packages, *packages])
    else:
        reproduction.write(reducer, row, subgraph, tool)
    confirmed = reproduction.confirm(reducer, row, subgraph.folder, tool, manifest.packages)
    if confirmed is None:
        return (
            "There is no reproduction: a plain script did not show the fault. The fault may come from how torchderby "
            "sets this backend up, or the script may need one of your files."
        )
    requirements, output = confirmed
    cause = known.causes().get(row.cause or "")
    text = reproduction.report(
        row,
        tool,
        subgraph.parts,
        requirements,
        output,
        machine=manifest.machine,
        has_file=subgraph.form == "file",
        model_is_exported=case.model.kind.is_exported,
        source=cause.source if cause else None,
    )
    store.add_reproduction(case, subgraph.folder, {"requirements.txt": requirements, "report.md": text})
    return None


def _explain_by_kind(reducer: FaultReducer, store: RunWriter) -> Diagnosis:
    """Let the model's kind search for the module behind a wrong row. Without one, the wrong tensor's layer is named."""
    packages = reducer.locate_by_kind()
    fault, subgraph = reducer.fault, reducer.smallest
    row = replace(fault.row, blame="backend")
    if subgraph is None:
        store.put(replace(row, culprit=fault.wrong_tensor and fault.wrong_tensor.rpartition(".")[0]))
        return Diagnosis(remark=_NOT_SHOWN_IN_ONE_PASS if reducer.builds else _NO_SCRIPT, builds=reducer.builds)
    (part,) = subgraph.parts
    row = replace(row, culprit=part.module, operator=part.operator, source_line=part.source_line)
    why = "Compiled by itself, this module gives a wrong loss, gradient or buffer."
    store.put(replace(row, cause=known.UNKNOWN, why=why, fix=f"Write this module with other operators. {_SEND}"))
    remark = _reproduce(reducer, subgraph, store, packages)
    return Diagnosis(parts=[part], code=_source_text(part.source_line), builds=reducer.builds, remark=remark)


def _why_not_searched(fault: Fault, plan: LoadedPlan) -> str | None:
    """Return a message that says why this fault cannot be searched for, or None if the search can go ahead."""
    if fault.case.info.runs and fault.artefacts.reference is None:
        return "The reference failed, not the backend, so there was no search for a faulty layer."
    if fault.failure and fault.case.model.kind.locates_faults:
        return (
            f"A failure is not searched with --task {fault.row.task}; without it, the forward pass alone is searched."
        )
    if fault.case.source.onnx_file:
        return "Your own ONNX file is not searched, since its nodes cannot be traced to the model's layers."
    if fault.row.precision == "int8" and not fault.failure:
        return "int8 is judged by the task, to which every layer adds some error, so no single operator is at fault."
    if plan.capabilities.gpu and plan.capabilities.gpu.exclusive:
        return "The search needs several processes on the GPU, which is in exclusive-process mode."
    return None


def _explain_fault(
    fault: Fault, plan: LoadedPlan, pool: WorkerPool, store: RunWriter, report_step: Callable[[str], None]
) -> Diagnosis:
    """Search for the fault, add the findings to the stored row, and return the details that a row has no field for."""
    if remark := _why_not_searched(fault, plan):
        return Diagnosis(remark=remark)
    diagnosis = Diagnosis()
    with FaultReducer(fault, pool, plan.options.timeout_s, report_step) as reducer:
        try:
            if fault.case.model.kind.locates_faults:
                report_step("compiling the modules near the fault")
                return _explain_by_kind(reducer, store)
            reducer.open_model()
            if with_state := model_faults.with_state(reducer):
                store.put(with_state)
                return diagnosis
            store.put(row := _located(reducer))
            subgraph = reducer.smallest
            diagnosis = Diagnosis(parts=subgraph.parts if subgraph else [], code=_source_text(row.source_line))
            if row.blame == "model" and model_faults.faulty_operator(reducer):  # No tool's makers need a report.
                return replace(diagnosis, builds=reducer.builds)
            report_step("confirming the reproduction")
            remarks = [
                _GENERAL if reducer.general else None,
                _reproduce(reducer, subgraph, store, []) if subgraph else _NOT_SHOWN,
            ]
            diagnosis.remark = " ".join(filter(None, remarks)) or None
        except Failure as failure:
            diagnosis.remark = f"The search stopped early: {reading.cause_of_failure(failure).message}"
        return replace(diagnosis, builds=reducer.builds, is_general=reducer.general)


def _harmful_layers(case: Case, stages: Stages) -> list[LayerHarm]:
    """Return the layers in which the case's precision does the most harm, without those that it keeps in fp32."""
    model = case.model
    if model.settings.precision not in MIXED_PRECISIONS or case.source.onnx_file:
        return []
    with suppress(Failure):
        return reduced_layers(stages.measure_layers(model), model.settings.precision, model.settings.mix)[
            :_MOST_HARMFUL
        ]
    return []


def explain(
    outcomes: Sequence[Outcome],
    plan: LoadedPlan,
    pool: WorkerPool,
    store: RunWriter,
    lock: MachineLock,
    progress: Progress,
    prepare: Prepare,
    stages: Stages,
) -> None:
    """Store a diagnosis for each of a model's timed, failed and wrong cases.

    The first outcome is the baseline's. A correct baseline gets a diagnosis only if the user named that backend.
    """

    def report_step(row: Row, step: str) -> None:
        progress.stage(f"{row.title} on {row.label}: {step}")

    gpu = plan.capabilities.gpu
    baseline = outcomes[0]
    correct = [outcome for outcome in outcomes if isinstance(outcome, Verified) and store.row(outcome.case).is_timed]
    if to_profile := [outcome for outcome in correct if outcome is not baseline or outcome.case.backend.by_name]:
        with lock.timing():
            baseline_steps = slowness.profile(correct[0], gpu) if correct[0] is baseline else "it did not run"
            for verified in to_profile:
                report_step(verified.case.row, "profiling")
                diagnosis = slowness.explain(verified, baseline_steps, gpu)
                if store.row(verified.case).status == "unverified":  # A model that overflows proves nothing.
                    diagnosis.harmful_layers = _harmful_layers(verified.case, stages)
                store.add_diagnosis(verified.case, diagnosis)
    for verified in correct:
        verified.process.stop()
    for outcome in outcomes:
        row = store.row(outcome.case)
        if isinstance(outcome, Failed | Verified) and row.status in ("failed", "wrong"):
            if isinstance(outcome, Failed):
                fault = Fault(outcome.case, row, outcome.artefacts, outcome.failure)
            else:
                verdict = outcome.verification.verdict
                places = verdict.wrong_input, verdict.wrong_reference, verdict.wrong_tensor
                fault = Fault(outcome.case, row, outcome.artefacts, None, *places)
            with lock.building():
                diagnosis = _explain_fault(fault, plan, pool, store, partial(report_step, row))
                if row.status == "wrong":
                    diagnosis.harmful_layers = _harmful_layers(outcome.case, stages)
            if not diagnosis.is_general and not _why_not_searched(fault, plan):
                diagnosis.way_out = way_out.try_partial(
                    outcome.case, row, baseline, plan.capabilities, prepare, lock, partial(report_step, row)
                )
            store.add_diagnosis(outcome.case, diagnosis)
