"""Rows that give other outputs did other work, so they share neither a case nor a build."""

from dataclasses import replace

from harness.core import protocol
from harness.core.job import OutputInfo


def test_dropping_an_output_changes_the_case_and_the_cache_keys(fake, monkeypatch):
    def run_without(dropped):
        def with_outputs(program, scope, **fields):
            outputs = [OutputInfo(name=name, path=name, shape=[], counts=name not in dropped) for name in "abc"]
            scope = replace(scope, outputs=[name for name in "abc" if name not in dropped], dropped_outputs=dropped)
            return model_info(program=replace(program, outputs=outputs), scope=scope, **fields)

        monkeypatch.setattr(protocol, "ModelInfo", with_outputs)
        row = fake.run("onnxruntime", verb="check").rows["onnxruntime"]
        return row.case, len(fake.sent(protocol.BuildReference, protocol.Export, protocol.Build))

    model_info = protocol.ModelInfo
    case, made = run_without([])
    assert made == 3
    assert run_without(["b"]) == (f"{case}/outputs=a,c", made)
    assert run_without([]) == (case, 0)
