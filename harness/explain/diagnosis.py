"""Explain each of a model's rows. A correct one gets its profile; any other gets who, where, why and a reproduction."""

import linecache
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from harness.causes import known, reading
from harness.core.diagnosis import Diagnosis
from harness.core.errors import Failure
from harness.core.rows import Row
from harness.explain import reproduction, slowness
from harness.explain.fault_reducer import Fault, FaultReducer, Subgraph
from harness.runner.host.lock import MachineLock
from harness.runner.planning.plan import LoadedPlan
from harness.runner.preparing.outcomes import Failed, Outcome, Verified
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress
from harness.runner.storing.run_writer import RunWriter
from harness.subgraphs.protocol import FindSourceLine

_SEND = "Send the reproduction to the tool's makers."
_GENERAL = "A model of one unrelated operator shows the same fault, so no layer of yours is to blame."
_NOT_SHOWN = (
    "Neither the model nor a part of it showed the fault when built again. It may need many calls, the model's state, "
    "or the rest of the model's shapes."
)


def _with_blame(row: Row, reducer: FaultReducer) -> Row:
    cause = known.causes().get(row.cause or "")
    blame = cause.blame if cause and cause.blame else reducer.blame
    if blame == "exporter" and reducer.fault.case.model.kind.is_exported:
        blame = "model"
    return replace(row, blame=blame)


def _with_place(row: Row, reducer: FaultReducer) -> Row:
    """Of several operators, the last: what comes before it only prepares its inputs."""
    fault, subgraph = reducer.fault, reducer.smallest
    if reducer.general:
        return row
    if fault.failure and not fault.case.backend.file and (not subgraph or subgraph.form in ("children", "module")):
        row = replace(row, source_line=reducer.call_extractor(FindSourceLine(fault.failure.trace)).line)
    if subgraph is None:
        return row
    operators, last = ", ".join(dict.fromkeys(part.operator for part in subgraph.parts)), subgraph.parts[-1]
    return replace(row, culprit=last.module, operator=operators, source_line=row.source_line or last.source_line)


def _with_cause_of_wrong_answer(row: Row, reducer: FaultReducer) -> Row:
    """Add the known cause that matches the compiler at fault and the operators of the smallest wrong subgraph."""
    backend = reducer.fault.case.backend
    culprit = None if backend.file else backend.variant.partition(":")[0]
    what_happened = "The answer is wrong"
    if row.blame == "exporter":
        culprit = "exporter"
        what_happened = "The ONNX file itself gives another answer than PyTorch"
    operators = " ".join(part.detail for part in reducer.smallest.parts) if reducer.smallest else ""
    for cause in known.causes().values():
        if culprit and cause.wrong_answer_from == culprit and cause.match(operators) is not None:
            return replace(row, cause=cause.id, why=cause.cause, fix=cause.fix)
    return replace(row, cause=known.UNKNOWN, why=f"{what_happened}, for a reason that is unknown.")


def _located(reducer: FaultReducer) -> Row:
    reducer.locate()
    row = _with_place(_with_blame(reducer.fault.row, reducer), reducer)
    if reducer.fault.failure is None:
        row = _with_cause_of_wrong_answer(row, reducer)
    if reducer.smallest and row.cause == known.UNKNOWN:
        row = replace(row, fix=_SEND if reducer.general else f"Write this step with other operators. {_SEND}")
    return row


def _code(place: str | None) -> str | None:
    file, _, number = (place or "").rpartition(":")
    if not number.isdigit():
        return None
    return linecache.getline(file, int(number)).strip()[:200] or None


def _reproduce(reducer: FaultReducer, subgraph: Subgraph, store: RunWriter) -> str | None:
    """Store a reproduction, or say why there is none."""
    case, manifest = reducer.fault.case, store.run.manifest
    if (tool := reproduction.tool_of(case, subgraph)) is None:
        return "There is no reproduction, since torchderby has no script that calls this backend."
    row = store.row(case)
    shown = reproduction.assemble(reducer, row, subgraph, tool, manifest.packages)
    if shown is None:
        return (
            "There is no reproduction: a plain script did not show the fault. It may lie in how torchderby sets this "
            "backend up, or the script may lack a file of yours."
        )
    cause = known.causes().get(row.cause or "")
    text = reproduction.report(
        row,
        tool,
        subgraph.parts,
        *shown,
        machine=manifest.machine,
        has_file=subgraph.form == "file",
        bare_file=case.model.kind.is_exported,
        source=cause.source if cause else None,
    )
    store.add_reproduction(case, subgraph.folder, {"requirements.txt": shown[0], "report.md": text})
    return None


def _why_not_searched(fault: Fault, plan: LoadedPlan) -> str | None:
    if fault.case.info.runs and fault.artefacts.reference is None:
        return "It is the reference that failed, so the backend was not searched."
    if fault.case.source.onnx_file:
        return "A file of your own is not searched, since its nodes cannot be traced to the model's layers."
    if fault.row.precision == "int8" and not fault.failure:
        return "int8 is judged by the task, which no single operator decides, so it is not searched."
    if plan.capabilities.gpu and plan.capabilities.gpu.exclusive:
        return "The search needs several processes on the GPU, which is in exclusive-process mode."
    return None


def _explain_fault(
    fault: Fault, plan: LoadedPlan, pool: WorkerPool, store: RunWriter, tell: Callable[[str], None]
) -> Diagnosis:
    """Add to the stored row, and return the rest of the diagnosis."""
    if remark := _why_not_searched(fault, plan):
        return Diagnosis(remark=remark)
    found = Diagnosis()
    with FaultReducer(fault, pool, plan.options.timeout_s, tell) as reducer:
        try:
            store.put(row := _located(reducer))
            subgraph = reducer.smallest
            found = Diagnosis(parts=subgraph.parts if subgraph else [], code=_code(row.source_line))
            tell("confirming the reproduction")
            remarks = [
                _GENERAL if reducer.general else None,
                _reproduce(reducer, subgraph, store) if subgraph else _NOT_SHOWN,
            ]
            found.remark = " ".join(filter(None, remarks)) or None
        except Failure as failure:
            found.remark = f"The search stopped early: {reading.cause_of_failure(failure).message}"
        return replace(found, builds=reducer.builds)


def explain(
    outcomes: Sequence[Outcome],
    plan: LoadedPlan,
    pool: WorkerPool,
    store: RunWriter,
    lock: MachineLock,
    progress: Progress,
) -> None:
    """The baseline is the first. It is explained only if the user named it."""

    def tell(row: Row, step: str) -> None:
        progress.stage(f"{row.title} on {row.label}: {step}")

    gpu, baseline = plan.capabilities.gpu, outcomes[0]
    correct = [one for one in outcomes if isinstance(one, Verified) and store.row(one.case).is_timed]
    if asked := [one for one in correct if one is not baseline or one.case.backend.by_name]:
        with lock.timing():
            baseline_steps = slowness.profile(correct[0], gpu) if correct[0] is baseline else "it did not run"
            for verified in asked:
                tell(verified.case.row, "profiling")
                store.add_diagnosis(verified.case, slowness.explain(verified, baseline_steps, gpu))
    for verified in correct:
        verified.process.stop()
    for one in outcomes:
        row = store.row(one.case)
        if isinstance(one, Failed | Verified) and row.status in ("failed", "wrong"):
            if isinstance(one, Failed):
                fault = Fault(one.case, row, one.artefacts, one.failure, wrong_input=None)
            else:
                fault = Fault(one.case, row, one.artefacts, None, one.verification.verdict.wrong_input)
            with lock.building():
                found = _explain_fault(fault, plan, pool, store, partial(tell, row))
            store.add_diagnosis(one.case, found)
