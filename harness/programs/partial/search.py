"""Choose the parts to compile. Try the outermost modules first, and descend into each that cannot be compiled.

The search goes in rounds. A round builds its candidates, and then checks them all in one pass over the inputs. Of the
candidates with one structure, only the first is tried at once, and the others follow its result in the next round.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.core import private_api, records
from harness.core.backend import Backend
from harness.core.errors import first_few
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.parts import MIN_SHARE, PartResult, PartStatus
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.programs.partial import builds, checking, files, survey, swapping
from harness.programs.partial.candidates import Attempt, Candidate
from harness.programs.partial.inputs import Inputs
from harness.programs.partial.survey import Site
from harness.programs.partial.swapping import Arguments, Call, Forward, Part

_MAX_SIGNATURES = 4  # A module that is called in more ways than this has an argument that changes from call to call.
# A build that takes its weights as inputs cannot fold or repack them. It is tried if it would save this many builds,
# and is used if it takes at most this multiple of the time of a build with its own weights.
_MIN_SAVED_BUILDS = 2
_MAX_SHARED_RATIO = 1.05


class NothingCompiled(RuntimeError):
    """No part of the model could be compiled."""


def named(path: str, name: str) -> bool:
    """Return whether `--keep NAME` means the module at this path. A name may leave out the start of the path."""
    return f".{path}".endswith(f".{name}")


class Search:
    """Searches the workload's modules, and leaves the chosen builds and the report in `folder`."""

    def __init__(self, backend: Backend, job: Job, workload: Workload, inputs: Inputs, folder: Path) -> None:
        self._backend = backend
        self._job = job
        self._inputs = inputs
        self._folder = folder
        self._checker = checking.Checker(backend, job, inputs, folder)
        self._abandoned = files.abandoned(folder)
        self._modules = survey.modules_by_path(workload.module)
        kept = (module for path, module in self._modules.items() for name in job.spec.keep or () if named(path, name))
        self._kept = {layer for module in kept for layer in module.modules()}
        settings = job.settings
        self._needs_fixed_shapes = backend.traces or bool(backend.declines(settings.device, settings.precision, True))
        self._top = survey.take(inputs, self._modules, inputs.reference.stateful)
        self._signatures = Counter(path for path, _ in {(site.path, site.signature) for site in self._top.walk()})
        self._tried: dict[str, Candidate] = {}  # by key; a module that several callers share is tried only once
        self._precedents: dict[str, Candidate] = {}  # the first candidate that was tried, by structure

    def _candidates_in(self, callers: Iterable[tuple[Candidate | None, Sequence[Site]]]) -> list[Candidate]:
        """Return the candidates that these sites call, without those that take too little time."""
        by_call: dict[tuple[str, str], Candidate] = {}
        for parent, sites in callers:
            for call, site in (pair for caller in sites for pair in caller.children.items()):
                by_call.setdefault(call, Candidate(self._modules[site.path], [], parent)).sites.append(site)
        ns_by_structure: Counter[str] = Counter()
        for candidate in by_call.values():
            ns_by_structure[swapping.structure_of(candidate.module)] += candidate.ns.total()
        least_ns = MIN_SHARE * self._top.ns.total()
        candidates = [
            candidate
            for candidate in by_call.values()
            if candidate.module in self._kept or ns_by_structure[swapping.structure_of(candidate.module)] >= least_ns
        ]
        any_compiled = any(tried.status == "compiled" for tried in self._tried.values())
        for candidate in candidates:
            if candidate.parent:
                candidate.parent.children.append(candidate)
                candidate.fails_when_plain = candidate.parent.fails_when_plain
                is_in_slower = candidate.parent.status == "slower" and candidate.parent.attempt is not None
                candidate.must_be_faster = any_compiled or is_in_slower or candidate.parent.must_be_faster
        return candidates

    def _without_building(self, candidate: Candidate) -> tuple[PartStatus, Note] | None:
        """Return the status and the reason of a candidate that need not be built, or None if it must be."""
        called = {site.path: self._modules[site.path] for caller in candidate.sites for site in caller.walk()}
        if candidate.module in self._kept:
            return "kept", Note("It was named with --keep.")
        if kept := next((path for path, module in called.items() if module in self._kept), None):
            return "unsuitable", Note(f"It calls {kept}, which was named with --keep.")
        if obstacle := next(filter(None, (site.obstacle for site in candidate.sites)), None):
            return "unsuitable", Note(obstacle)
        hooked = [
            path for path, module in called.items() if private_api.forward_hooks(module) and path != candidate.path
        ]
        if hooked and candidate.path:
            return "unsuitable", Note(f"It calls {first_few(hooked)} with a forward hook, which a build would not run.")
        if not candidate.first_input:
            return "unsuitable", Note("It gets an empty tensor in every call.")
        if candidate.path and self._signatures[candidate.path] > _MAX_SIGNATURES:
            return "unsuitable", Note("It takes an argument that is not a tensor and changes from call to call.")
        if reason := self._abandoned.get(candidate.key):
            return "failed", reason
        precedent = self._precedents.get(candidate.structure)
        if precedent and precedent.status in ("failed", "slower"):
            return precedent.status, Note(f"It has the same structure as {precedent.path}.")
        return None

    def _record_examples(self, candidates: Sequence[Candidate]) -> None:
        """Run the model until each candidate has a call and its output for the first shapes of each of its builds."""
        wanted: dict[torch.nn.Module, list[tuple[Candidate, swapping.Shapes]]] = {}
        for candidate in candidates:
            for first, *_ in candidate.shape_sets(self._needs_fixed_shapes):
                wanted.setdefault(candidate.module, []).append((candidate, first))

        def record(module: torch.nn.Module, forward: Forward, arguments: Arguments) -> Any:
            call = Call.of(*arguments)
            untouched = checking.cloned(call)
            output = swapping.in_pytorch(forward, call)
            for candidate, shapes in wanted[module]:
                if (candidate.signature, shapes) == (call.signature, call.shapes):
                    layout = checking.eager_output(self._job, candidate.path, trees.map_tensors(torch.detach, output))
                    candidate.examples.setdefault(shapes, (untouched, layout))
            return output

        numbers = {candidate.first_input[shapes] for pairs in wanted.values() for candidate, shapes in pairs}
        with survey.intercepting({module: partial(record, module) for module in wanted}):
            for number in sorted(numbers):
                self._inputs.run(number)

    def _build(self, candidate: Candidate, takes_weights: bool = False, is_plain: bool = False) -> Attempt:
        attempt = Attempt([])
        module = builds.bare(candidate.module, candidate.path, self._job)
        for number, served in enumerate(candidate.shape_sets(self._needs_fixed_shapes)):
            if attempt.fault or served[0] not in candidate.examples:
                continue
            self._inputs.heartbeat()
            name = f"{'shared' if takes_weights else 'part'}_{candidate.key}_{number}"
            part = Part(candidate.path, candidate.signature, name, takes_weights, served, [], is_plain)
            with checking.blaming(attempt, candidate, self._folder):
                built = builds.build(
                    self._backend, self._job, part, module, *candidate.examples[served[0]], self._folder
                )
                attempt.parts.append(replace(part, conditions=built.conditions, is_plain=built.is_plain))
                attempt.build_s += built.seconds
            attempt.reached_backend = builds.reached_backend(self._backend, self._folder / name)
        return attempt

    def _attempts_for(self, candidate: Candidate, followers: int) -> list[Attempt]:
        """Build the candidate, or lend it its precedent's build. A second attempt has a build that could be shared."""
        precedent = self._precedents.get(candidate.structure)
        if precedent and precedent.status == "compiled" and precedent.attempt:
            parts = precedent.attempt.parts
            if parts[0].takes_weights or not swapping.weights_of(candidate.module):
                return [Attempt([replace(part, module=candidate.path) for part in parts])]
        own = self._build(candidate)
        has_build_step = self._backend.reads != "module" or type(self._backend).build is not Backend.build
        could_share = followers >= _MIN_SAVED_BUILDS and has_build_step and swapping.weights_of(candidate.module)
        return [own, self._build(candidate, takes_weights=True)] if could_share and not own.fault else [own]

    def _check(self, attempts: Mapping[Candidate, Sequence[Attempt]]) -> None:
        self._checker.check([(key, attempt) for key, own in attempts.items() for attempt in own if not attempt.fault])

    def _with_plain_recipe(self, attempts: Mapping[Candidate, Sequence[Attempt]]) -> dict[Candidate, list[Attempt]]:
        """Try the failed and wrong candidates again, so that a compiler is not blamed for one of our additions."""
        retried = {
            candidate: [self._build(candidate, is_plain=True)]
            for candidate, (own, *_) in attempts.items()
            if own.fault and own.reached_backend and self._job.settings.recipe and not candidate.fails_when_plain
        }
        self._check(retried)
        for candidate, (attempt,) in retried.items():
            candidate.fails_when_plain = bool(attempt.fault)
        return retried

    def _conclude(self, candidate: Candidate, attempts: Sequence[Attempt]) -> None:
        own, shared = attempts[0], attempts[-1]
        is_shared = own.ratio and shared.ratio and not (own.fault or shared.fault)
        attempt = shared if is_shared and (shared.ratio or 0) <= _MAX_SHARED_RATIO * (own.ratio or 0) else own
        candidate.attempt, candidate.examples = attempt, {}
        candidate.status, candidate.reason = attempt.fault or ("compiled", None)
        if not attempt.fault and (attempt.ratio or 0) > 1:
            reason = f"With its copies, it takes {attempt.ratio:.2f} times as long as in PyTorch."
            candidate.status, candidate.reason = "slower", Note(reason)
        self._precedents.setdefault(candidate.structure, candidate)
        self._tried[candidate.key] = candidate

    def _round(self, pending: Sequence[Candidate]) -> list[Candidate]:
        """Decide the candidates that need not wait for another, and return the candidates of the next round."""
        to_try: list[Candidate] = []
        waiting: list[Candidate] = []
        for candidate in pending:
            if earlier := self._tried.get(candidate.key):
                candidate.status, candidate.reason = earlier.status, earlier.reason
                candidate.attempt = earlier.attempt and replace(earlier.attempt, build_s=0.0)
            elif decided := self._without_building(candidate):
                candidate.status, candidate.reason = decided
            elif any(candidate.key == other.key for other in to_try) or (
                candidate.structure not in self._precedents
                and any(candidate.structure == other.structure for other in to_try)
            ):
                waiting.append(candidate)
            else:
                to_try.append(candidate)
        self._record_examples(to_try)
        followers = Counter(candidate.structure for candidate in waiting)
        attempts = {candidate: self._attempts_for(candidate, followers[candidate.structure]) for candidate in to_try}
        self._check(attempts)
        for candidate, own in (attempts | self._with_plain_recipe(attempts)).items():
            self._conclude(candidate, own)
        left = [candidate for candidate in pending if candidate.status not in (None, "compiled", "kept")]
        return waiting + self._candidates_in((candidate, candidate.sites) for candidate in left)

    def _result(self, candidate: Candidate, uses: Counter[str]) -> PartResult:
        assert candidate.status is not None
        attempt, reason = candidate.attempt or Attempt([]), candidate.reason
        eager_ns = candidate.served_ns(attempt.parts) if candidate.status == "compiled" else candidate.ns.total()
        eager_ms = eager_ns / len(self._inputs.timed) / 1e6
        return PartResult(
            module=candidate.path,
            class_name=type(candidate.module).__name__,
            depth=candidate.depth,
            status=candidate.status,
            reason=reason.text if reason else None,
            public_reason=reason.public if reason else None,
            eager_ms=eager_ms,
            compiled_ms=eager_ms * attempt.ratio if attempt.ratio and not attempt.fault else None,
            build_s=attempt.build_s,
            shares_build=any(uses[part.build] > 1 for part in attempt.parts),
        )

    def run(self, pristine: Callable[[], Workload]) -> None:
        """Carry out the search. `pristine` returns a copy of the workload that has never been called."""
        pending = tops = self._candidates_in([(None, [self._top])])
        while pending:
            pending = self._round(pending)
        if not any(candidate.status == "compiled" for top in tops for candidate in top.walk()):
            _keep_largest_correct(tops)
        listed = [candidate for top in tops for candidate in top.walk()]
        chosen = [(entry, entry.attempt.parts) for entry in listed if entry.status == "compiled" and entry.attempt]
        if not chosen:
            details = "".join(
                f"; {entry.path or 'the model itself'}: {entry.reason.text}" for entry in listed[:1] if entry.reason
            )
            raise NothingCompiled(f"no part of the model could be compiled{details}")
        parts = list({(part.module, part.build): part for _, own in chosen for part in own}.values())
        modules = survey.modules_by_path(pristine().module)
        signed = [replace(part, fingerprint=swapping.fingerprint(modules[part.module])) for part in parts]
        (self._folder / files.PARTS).write_text(records.dumps(signed))
        uses = Counter(part.build for part in parts)
        for unused in [path for path in self._folder.iterdir() if path.is_dir() and path.name not in uses]:
            shutil.rmtree(unused)
        # Each time is a median, so those of the parts can add up to slightly more than the whole's.
        share = min(sum(candidate.served_ns(own) for candidate, own in chosen) / self._top.ns.total(), 1.0)
        is_ours = any(type(modules[part.module]).__module__.startswith("harness.") for part in parts)
        refusal = "it was compiled whole, with a wrapper of ours; run it without --partial" if is_ours else None
        files.Report([self._result(candidate, uses) for candidate in listed], share, refusal).write(self._folder)


def _keep_largest_correct(candidates: Sequence[Candidate]) -> None:
    """Choose the outermost builds that are right although slower, since the row would otherwise time only PyTorch."""
    for candidate in candidates:
        if candidate.status == "slower" and candidate.attempt:
            candidate.status, candidate.reason, candidate.children = "compiled", None, []
        _keep_largest_correct(candidate.children)
