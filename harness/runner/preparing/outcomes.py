"""Define the outcomes that preparing a case can have, and turn each outcome into a row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.causes import reading
from harness.core import recipes
from harness.core.errors import Failure
from harness.core.notes import Note
from harness.core.protocol import LoadCost, TakeTurn, Verification
from harness.core.rows import UNSUPPORTED_VERSION, Row
from harness.core.verdict import Verdict
from harness.results.stats import schedule
from harness.runner.planning.cases import Case
from harness.runner.preparing.backend_process import Artefacts, BackendProcess
from harness.runner.preparing.scopes import with_scope


@dataclass(frozen=True)
class Unavailable:
    """The backend cannot run this model on this machine. `case.info.unavailable` says why."""

    case: Case


@dataclass(frozen=True)
class Failed:
    """A stage failed. `artefacts` holds what was made before the failure."""

    case: Case
    artefacts: Artefacts
    failure: Failure

    @property
    def reached_backend(self) -> bool:
        """Return whether the reference and the export were made, so that the backend's recipe may be at fault."""
        info = self.case.info
        artefacts = self.artefacts
        lacks_input = (info.runs and not artefacts.reference) or (info.reads != "module" and not artefacts.export)
        return not self.case.import_failure and not lacks_input


@dataclass(frozen=True)
class Built:
    """The build succeeded, and the backend only builds, so there is nothing to verify or time."""

    case: Case
    artefacts: Artefacts


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a worker measured as it loaded a backend and compared its outputs with the reference."""

    load: LoadCost
    verification: Verification
    start_s: float  # the time from starting a worker until it is ready for timing
    load_peak_mb: float  # the peak memory of the worker and the compilers that it started
    gpu_memory_mb: float | None


@dataclass(frozen=True, kw_only=True)
class Verified(Evidence):
    """The case's outputs were compared with the reference. `verification` says whether they are right."""

    case: Case
    artefacts: Artefacts
    process: BackendProcess
    is_cached: bool = False  # whether the evidence is that of an earlier run

    def ready_process(self) -> BackendProcess:
        """Return the case's process, with a new worker that is ready for timing if the last one was stopped."""
        if not self.process.worker:
            self.process.start()
            self.process.load()
            self.process.warm_up(self.verification.timing)
        return self.process

    def time_turn_ms(self, batches: Sequence[int] = ()) -> list[float]:
        """Time a single turn, apart from the run's own timing, and return the duration of each call.

        With `batches`, the calls are on those positions of `Verification.mix`, and not on generated inputs.
        """
        turn = schedule.turn_for(self.verification.call_s)
        request = TakeTurn(warm_s=turn.warm_s, calls=len(batches) or turn.calls, cpu=None, batches=list(batches))
        return [duration_ns / 1e6 for _, duration_ns in self.ready_process().call(request).calls]


Outcome = Unavailable | Failed | Built | Verified


def timeable(outcomes: Sequence[Outcome]) -> list[Verified]:
    """Return the outcomes whose cases ran and were not wrong. Their status is `ok` or `unverified`."""
    verified = (outcome for outcome in outcomes if isinstance(outcome, Verified))
    return [outcome for outcome in verified if outcome.verification.verdict.status != "wrong"]


def with_failure(row: Row, failure: Failure) -> Row:
    """Return the row marked as failed, or as unavailable if the failure shows that the backend cannot run here."""
    row = replace(row, error=None, error_budget=None).with_reason(Note(failure.reason, failure.public_reason))
    if failure.unavailable:
        cause = UNSUPPORTED_VERSION if failure.unsupported else None
        return replace(row, status="unavailable", stage=None, cause=cause)
    explanation = reading.cause_of_failure(failure)
    row = replace(row, status="failed", stage=failure.stage, symptom=failure.symptom)
    return replace(row, cause=explanation.cause, why=explanation.summary, fix=explanation.fix)


def with_verdict(row: Row, verdict: Verdict) -> Row:
    """Return the row with the verdict's status and measurements. Boxes and accuracy stay if the verdict has none."""
    row = replace(
        row,
        status=verdict.status,
        stage=None if verdict.status == "ok" else "verify",
        reason=verdict.reason,
        public_reason=verdict.public_reason,
        error=verdict.error,
        error_budget=verdict.error_budget,
        error_low=verdict.error_low,
        error_high=verdict.error_high,
        examples_needed=verdict.examples_needed,
    )
    if boxes := verdict.boxes:
        row = replace(
            row,
            boxes_compared=boxes.compared,
            boxes_missing=boxes.missing,
            boxes_extra=boxes.extra,
            boxes_moved=boxes.moved,
            boxes_relabelled=boxes.relabelled,
            postprocess_ms=verdict.postprocess_ms,
        )
    if accuracy := verdict.accuracy:
        row = replace(row, metric=accuracy.metric, metric_value=accuracy.value, pictures=accuracy.examples)
    return row


def _with_build_cost(row: Row, artefacts: Artefacts) -> Row:
    """Return the row with the total time and the peak memory of its export and its build."""
    entries = [entry for entry in (artefacts.export, artefacts.build) if entry]
    return replace(
        row,
        build_s=sum(entry.cost.seconds for entry in entries),
        cached=artefacts.build is not None and artefacts.build.reused,
        build_memory_mb=max((entry.cost.memory_mb for entry in entries), default=None),
    )


def _verified_row(outcome: Verified) -> Row:
    case = outcome.case
    load = outcome.load
    verification = outcome.verification
    row = _with_build_cost(with_verdict(case.row, verification.verdict), outcome.artefacts)
    run_mb = verification.peak_mb - load.idle_mb
    if outcome.artefacts.build is None:  # The backend compiled while it loaded, or in its first call.
        row = replace(
            row,
            build_s=(row.build_s or 0) + load.seconds + verification.compile_s,
            build_memory_mb=max(row.build_memory_mb or 0, outcome.load_peak_mb - load.idle_mb, run_mb),
        )
    else:
        row = replace(row, **case.model.kind.build_fields(outcome.artefacts.build.folder))
    row = row.with_notes(*case.model.info.notes, *verification.verdict.notes, case.row.current_note)
    return replace(
        with_scope(row, case, outcome.artefacts, verification.sizes_compared),
        status_cached=outcome.is_cached,
        inputs_compared=verification.inputs_compared,
        examples_given=case.model.info.examples,
        examples_compared=verification.verdict.examples_compared,
        graph_breaks=verification.graph_breaks,
        recompilations=verification.recompilations,
        cuda_graph=verification.cuda_graph,
        first_call_ms=1e3 * verification.first_call_s,
        run_memory_mb=run_mb,
        gpu_memory_mb=outcome.gpu_memory_mb,
    )


def _with_recipes(row: Row, case: Case, artefacts: Artefacts) -> Row:
    """Return the row with the recipes of its export and its build, and the reasons why other recipes were dropped."""
    export = artefacts.export_report
    name = recipes.name_of(case.recipe)
    notes: list[str | Note | None] = [row.current_note, export.note if export else None]
    if case.recipe != case.recipes[0] and row.status not in ("failed", "wrong", "unavailable"):
        notes.append(f"It runs with the recipe {name} in place of {recipes.name_of(case.recipes[0])}.")
    return replace(
        row.with_notes(*notes),
        recipe=name,
        export_recipe=recipes.name_of(export.recipe) if export else None,
        dropped_recipes=" ".join([*(export.dropped if export else ()), *case.dropped]) or None,
    )


def row_of(outcome: Outcome) -> Row:
    """Return the row that records this outcome. It has no times from the timing stage yet."""
    row = outcome.case.row
    match outcome:
        case Unavailable():
            info = outcome.case.info
            return replace(row, status="unavailable").with_reason(Note(str(info.unavailable), info.redacted))
        case Failed():
            row = with_failure(row, outcome.failure)
            if not outcome.reached_backend:
                return row
        case Built():
            row = _with_build_cost(replace(row, status="built"), outcome.artefacts)
        case Verified():
            row = _verified_row(outcome)
    return _with_recipes(row, outcome.case, outcome.artefacts)


def shape_warnings(rows: Sequence[Row]) -> Iterator[Note]:
    """Yield a warning for each `--dynamic` build that is ok at some shapes, and wrong or failed at others.

    A row that is ok vouches only for its own shape, although its build was meant for all the shapes.
    """
    builds: dict[tuple[str, str, str, int], set[str]] = {}
    for row in rows:
        if row.dynamic:
            builds.setdefault((row.model, row.backend, row.precision, row.threads), set()).add(row.status)
    for (model, backend, precision, _), statuses in builds.items():
        if "ok" in statuses and statuses & {"wrong", "failed"}:
            yield Note(f"the {precision} build of {backend} is right at only some of its shapes.").about(model)
