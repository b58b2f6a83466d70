"""Keep the evidence for a case's `ok`, so that a later `run` or `check` of the same build need not gather it again.

A run still compares the example and a sample of its timed calls in every worker that it times.
"""

import json
from pathlib import Path

from harness.backends import registry
from harness.core import records
from harness.results.cache import BuildCost, Cache
from harness.runner.host import surroundings
from harness.runner.planning import cache_keys
from harness.runner.planning.cases import Case
from harness.runner.preparing.backend_process import Artefacts, folder_of
from harness.runner.preparing.outcomes import Evidence

_FILE = "status.json"
_VERBS = ("run", "check")  # The other verbs are there to look into a build, so they always verify it.


def _folders(artefacts: Artefacts) -> list[str]:
    """Return the folders of these cache entries. An entry that is made again gets a new folder."""
    return [str(folder_of(entry)) for entry in (artefacts.reference, artefacts.export, artefacts.build)]


class StatusCache:
    """Finds, stores and discards the statuses of the cases of one run, whose verb is `verb`."""

    def __init__(self, cache: Cache, verb: str) -> None:
        self._cache = cache
        self._surroundings = surroundings.digest_of() if verb in _VERBS else None

    def _key(self, case: Case) -> str | None:
        """Return the case's key, or None if no key could cover all the code that decides its status.

        That is so for a third party's backend, which may read anything, and for a compiler that is being worked on.
        """
        backend = case.backend
        if not self._surroundings or backend.file or backend.python or not registry.is_built_in(backend.variant):
            return None
        if any(map(surroundings.is_source_tree, ("torch", backend.variant.partition(":")[0]))):
            return None
        return cache_keys.status(case, self._surroundings)

    def has(self, case: Case) -> bool:
        key = self._key(case)
        return key is not None and self._cache.find(key) is not None

    def find(self, case: Case, artefacts: Artefacts) -> Evidence | None:
        """Return the evidence that an earlier run gathered with these very artefacts, if there is any."""
        if (key := self._key(case)) and (entry := self._cache.find(key, thorough=True)):
            stored = json.loads((entry.folder / _FILE).read_bytes())
            if stored["folders"] == _folders(artefacts):
                return records.parse(Evidence, stored["evidence"])
            self._cache.discard(key)
        return None

    def store(self, case: Case, artefacts: Artefacts, evidence: Evidence) -> None:
        """Store the evidence if its status is `ok`. Any other status is worked out again by the next run."""

        def write(folder: Path) -> BuildCost:
            (folder / _FILE).write_text(records.dumps({"folders": _folders(artefacts), "evidence": evidence}))
            return BuildCost(0.0, 0.0)

        if evidence.verification.verdict.status == "ok" and (key := self._key(case)):
            self._cache.fetch(key, write, case.model.spec.name, "status")

    def discard(self, case: Case) -> None:
        if key := self._key(case):
            self._cache.discard(key)
