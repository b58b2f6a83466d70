"""Which recipes are tried, in what order, and what the row then says."""

import pytest

from harness.core.errors import CannotRun, ErrorReport, Failure
from harness.core.protocol import Build, BuildReference, Export, LoadBackend, TakeTurn
from harness.core.recipes import ExportReport, name_of
from harness.report import changes
from harness.results import runs
from harness.results.compare.compare import compare
from harness.results.compare.outcome import OldRuns, Rules

RECIPES = (("a", "b"), ("a",), ("b",))
WRONG = {"verdicts": ["wrong"]}


def raising(request, stage, symptom="error"):
    return {"raises": {request: Failure(stage, symptom, f"It fell over at {stage}.")}}


def built(fake):
    return [name_of(request.job.settings.recipe) for _, request in fake.sent(Build)]


@pytest.mark.parametrize(
    "fault", [WRONG, raising(Build, "compile"), raising(LoadBackend, "load"), raising(Build, "compile", "timeout")]
)
def test_the_plain_recipe_is_second_and_the_first_that_works_is_kept(fake, fault):
    fake.script("tvm", recipes=RECIPES, by_recipe={"a+b": fault, "a": WRONG})
    result = fake.run("tvm", quick=True)
    row = result.rows["tvm"]
    assert built(fake) == ["a+b", "plain", "a", "b"]
    assert (row.status, row.recipe, row.options, row.latency_ms > 0) == ("ok", "b", {}, True)
    assert row.dropped_recipes.startswith("The recipe a+b ")
    assert row.dropped_recipes.endswith("The recipe a was wrong: It differs.")
    kept = fake.sent(Build)[-1][1].folder.parent.name
    assert runs.read(result.run.folder).manifest.plan.models[0].cache.builds["tvm"] == kept


@pytest.mark.parametrize(("fault", "status"), [(WRONG, "wrong"), (raising(Build, "compile"), "failed")])
def test_a_fault_that_the_plain_recipe_has_too_costs_two_builds(fake, fault, status):
    fake.script("tvm", recipes=RECIPES, by_recipe={"a+b": fault, "plain": fault})
    row = fake.run("tvm", verb="check").rows["tvm"]
    assert (row.status, row.recipe, built(fake)) == (status, "plain", ["a+b", "plain"])


def test_a_recipe_between_may_work_where_the_plain_one_fails_in_another_way(fake):
    fake.script("tvm", recipes=RECIPES, by_recipe={"a+b": WRONG, "plain": raising(Build, "compile")})
    row = fake.run("tvm", verb="check").rows["tvm"]
    assert (row.status, row.recipe) == ("ok", "a")


def test_the_plain_recipe_is_timed_when_no_other_works(fake):
    fake.script("tvm", recipes=RECIPES, by_recipe={name_of(recipe): WRONG for recipe in RECIPES})
    row = fake.run("tvm", quick=True).rows["tvm"]
    assert (row.status, row.recipe, row.latency_ms > 0) == ("ok", "plain", True)


@pytest.mark.parametrize("fault", [{"rechecks": ["wrong"]}, raising(TakeTurn, "run", "crash")])
def test_a_fault_during_timing_is_also_tried_with_the_plain_recipe(fake, fault):
    fake.script("tvm", 20, recipes=RECIPES, by_recipe={"a+b": fault})
    result = fake.run("tvm", "openvino")
    row = result.rows["tvm"]
    assert (row.status, row.recipe, row.verdict) == ("ok", "plain", "slower")
    assert row.speedup == pytest.approx(0.5, rel=0.02)
    assert "during timing" in row.dropped_recipes
    assert len({frozenset(sample.round for sample in result.run.samples[row.case]) for row in result.run.rows}) == 1


def test_a_fault_during_timing_stands_if_the_plain_recipe_has_it_too(fake):
    fake.script("tvm", recipes=RECIPES, rechecks=["wrong"] * 2)
    result = fake.run("tvm")
    assert (result.rows["tvm"].status, result.rows["tvm"].recipe) == ("wrong", "plain")
    assert result.rows["eager"].latency_ms > 0


@pytest.mark.parametrize(("first_ms", "kept"), [(30, "a"), (10.5, "a+b"), (5, "a+b")])
def test_an_addition_that_may_cost_time_is_timed_against_a_build_without_it(fake, first_ms, kept):
    fake.script("tvm", recipes=RECIPES, info={"may_be_slower": ["b"]}, by_recipe={"a+b": {"ms": first_ms}})
    row = fake.run("tvm", quick=True).rows["tvm"]
    assert (row.recipe, "was slower" in (row.dropped_recipes or "")) == (kept, kept == "a")
    assert row.latency_ms == pytest.approx(10 if kept == "a" else first_ms, rel=0.02)


def test_the_user_can_ask_for_the_plain_recipe_and_compare_names_the_change(fake):
    fake.script("tvm", recipes=RECIPES)
    best, plain = fake.run("tvm", verb="check").run, fake.run("tvm", verb="check", recipe="plain").run
    assert (built(fake), fake.sent(Export)[0][1].plain) == (["plain"], True)
    comparison = compare(OldRuns(best), plain, Rules())
    assert [text for text, _ in changes.details(comparison)] == [
        "resnet50 on tvm changed its recipe from a+b to plain."
    ]
    described = changes.as_json(comparison)["changes"]
    assert {entry["backend"]: entry["recipe_changed"] for entry in described} == {"eager": False, "tvm": True}


def test_an_option_that_is_off_leaves_every_recipe(fake):
    fake.script("tvm", recipes=RECIPES, by_recipe={"b": WRONG})
    assert fake.run("tvm", verb="check", options=["tvm.a=false"]).rows["tvm"].recipe == "plain"
    assert built(fake) == ["b", "plain"]


@pytest.mark.parametrize(("is_plainest", "exports"), [(False, [False, True]), (True, [False])])
def test_a_backend_is_blamed_only_on_the_plainest_export(fake, is_plainest, exports):
    fake.export_report = ExportReport(recipe=("ranges",), is_plainest=is_plainest, dropped=[])
    fake.script("tvm", verdicts=["wrong"])
    row = fake.run("tvm", verb="check").rows["tvm"]
    assert [request.plain for _, request in fake.sent(Export)] == exports
    assert row.status == ("wrong" if is_plainest else "ok")


@pytest.mark.parametrize(("request_type", "stage"), [(BuildReference, "verify"), (Export, "export")])
def test_no_recipe_is_tried_when_the_backend_was_never_reached(fake, request_type, stage):
    fake.script("tvm", recipes=RECIPES)
    fake.raises[request_type] = fake.failure(stage)
    row = fake.run("tvm", verb="check").rows["tvm"]
    assert (row.status, row.stage, row.recipe, row.dropped_recipes) == ("failed", stage, None, None)


def test_what_a_backend_does_not_offer_is_unavailable(fake):
    fake.script("tvm", recipes=RECIPES, raises={Build: ErrorReport.of(CannotRun("No such kernel.")).at("compile")})
    row = fake.run("tvm", verb="check").rows["tvm"]
    assert (row.status, row.reason, row.cause, built(fake)) == ("unavailable", "No such kernel.", None, ["a+b"])
