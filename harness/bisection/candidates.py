"""List the versions that a bisection may try, from the good end to the bad end."""

from collections.abc import Sequence

from packaging.version import Version

from harness.core.errors import BadInput
from harness.runner.options import backend_spec
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import capabilities
from harness.runner.processes import environments
from harness.runner.progress import Progress
from harness.runner.resources import pool_for


def _variant(options: RunOptions) -> str:
    """Return the name of the backend to bisect. Raise `BadInput` unless the options describe exactly one case."""
    if len({config.title for config in options.on("cpu").configs}) > 1:
        raise BadInput("bisect takes one case, so give one value for each of --batch, --size, --dim and the like")
    named = [backend for backend in options.backends if backend.by_name]
    if len(named) != 1 or named[0] != BackendSpec(named[0].variant, named[0].variant, by_name=True):
        raise BadInput("bisect needs one --backend, by its name alone, such as --backend onnxruntime")
    return named[0].variant


def _releases(options: RunOptions, variant: str, ends: Sequence[Version], progress: Progress) -> list[Version]:
    """Return the releases of the backend's main package that lie between the two ends."""
    progress.preparing("listing the releases")
    with pool_for(options, progress) as pool:
        device = options.device or capabilities.describe_machine(pool, [], None).device
        with pool.start(pool.scratch / "packages.log") as worker:
            try:
                requirement = environments.packages_of(worker, variant, device)[0]
                return environments.releases_between(requirement, min(ends), max(ends))
            except environments.NotInstalled as error:
                raise BadInput(f"cannot list the releases from {min(ends)} to {max(ends)}: {error}") from error


def of(
    options: RunOptions, good: str | None, bad: str | None, pythons: Sequence[str], progress: Progress
) -> list[BackendSpec]:
    """Return the candidates in order from good to bad.

    They are either the releases from `good` to `bad`, or the Python environments in the order that the user gave.
    """
    variant = _variant(options)
    if len(pythons) > 1 and not good and not bad:
        candidates = [backend_spec.parse(f"{variant}@{python}") for python in pythons]
        backend_spec.require_distinct("environment", [candidate.name for candidate in candidates])
        return candidates
    if pythons or not good or not bad:
        raise BadInput(
            "bisect needs --good VERSION and --bad VERSION, or else --python for each of two or more environments"
        )
    ends = [Version(str(backend_spec.parse(f"{variant}=={end}").version)) for end in (good, bad)]
    if ends[0] == ends[1]:
        raise BadInput(f"--good and --bad are both {ends[0]}; give two different versions")
    releases = sorted(_releases(options, variant, ends, progress), reverse=ends[0] > ends[1])
    return [backend_spec.parse(f"{variant}=={release}") for release in releases]
