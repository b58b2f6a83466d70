"""Tests of how a worker describes a backend to the parent."""

from harness import Backend
from harness.backends import registry
from harness.core.protocol import BackendSource, DescribeBackend
from harness.worker.service import Service


class Plain(Backend):
    def version(self):
        return "plain"

    def load(self, source, settings, folder):
        raise NotImplementedError


class WithInt8(Plain):
    def at_int8(self):
        return Int8()


class Int8(WithInt8):
    """Inherits `at_int8`, which therefore returns a new backend each time."""

    def version(self):
        return "int8"


def describe(backend, monkeypatch):
    monkeypatch.setattr(registry, "create", lambda name, precision: backend)
    source = BackendSource(name="plug-in", file=None)
    request = DescribeBackend(backend=source, device="cpu", external=False, options=[("level", 3)])
    return Service(lambda stage: None).answer(request)


def test_the_int8_backend_is_described_once_and_not_asked_for_another(monkeypatch):
    info = describe(WithInt8(), monkeypatch)
    assert (info.version, len(info.refusals)) == ("plain", 1)
    assert (info.at_int8.version, info.at_int8.refusals, info.at_int8.at_int8) == ("int8", [], None)


def test_a_backend_that_runs_int8_itself_has_no_second_description(monkeypatch):
    info = describe(Plain(), monkeypatch)
    assert (info.version, info.at_int8) == ("plain", None)
