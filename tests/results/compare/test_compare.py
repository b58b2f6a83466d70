import pytest
from markdown_it import MarkdownIt

from harness.core.rows import UNSUPPORTED_VERSION
from harness.results import history
from harness.results.compare.compare import compare
from harness.results.compare.outcome import OldRuns, Rules

UPGRADE = {"packages": {"torch": "2.15.0"}, "torch": {"commit": "b" * 40}}


def compared(command, *flags, status=0):
    found = command.json("compare", *(flags or ("previous", "latest")), status=status)
    return found, {change["backend"]: change for change in found["changes"]}


def test_a_slower_machine_is_no_regression(fake_runs, command):
    fake_runs.add()
    fake_runs.add(pace=1.3)
    _, changes = compared(command)
    assert {name: change["control"] for name, change in changes.items()} == {
        "eager": "yardstick",
        "inductor": "eager and yardstick",
    }
    for change in changes.values():
        assert change["raw_ratio"] > 1.1
        assert change["ratio"] == pytest.approx(1, abs=0.02)
        assert change["ratio_low"] < 1 < change["ratio_high"]


def test_a_faster_machine_hides_no_regression(fake_runs, command):
    fake_runs.add()
    fake_runs.add({"inductor": 11}, pace=0.85)
    _, changes = compared(command, status=1)
    assert (changes["inductor"]["change"], changes["inductor"]["raw_ratio"] < 1) == ("slower", True)
    assert changes["inductor"]["ratio"] == pytest.approx(1.1, abs=0.02)
    assert compared(command, "previous", "latest", "--threshold=20%")[1]["inductor"]["change"] == "same"
    assert compared(command, "latest", fake_runs.runs[0].id, status=3)[1]["inductor"]["change"] == "faster"


@pytest.mark.parametrize(
    ("difference", "why"),
    [(UPGRADE, "torch changed"), ({"identity": {"digest": "new"}}, "the model changed"), ({}, "it moved by +")],
)
def test_a_slowdown_that_eager_shares_is_caught(fake_runs, command, difference, why):
    fake_runs.add()
    fake_runs.add({"eager": 22, "inductor": 11}, **difference)
    found, changes = compared(command, status=1)
    assert [(change["change"], change["control"]) for change in changes.values()] == [("slower", "yardstick")] * 2
    assert f"Eager cannot show the machine's speed, since {why}" in found["notes"][0]


def test_without_a_yardstick_eager_is_the_control(fake_runs, command):
    fake_runs.add()
    fake_runs.add({"inductor": 11}, pace=1.2, packages={"numpy": "3.0.0"})
    found, changes = compared(command, status=1)
    assert (changes["inductor"]["change"], changes["inductor"]["control"]) == ("slower", "eager")
    assert (changes["eager"]["change"], changes["eager"]["ratio"]) == ("unclear", None)
    assert "The control workload cannot show the machine's speed, since it changed" in found["notes"][0]


def test_without_any_control_only_a_gross_change_counts(fake_runs, command):
    fake_runs.add(yardstick=False)
    fake_runs.add({"inductor": 30}, pace=1.1, yardstick=False, **UPGRADE)
    _, changes = compared(command, status=1)
    assert [(one["change"], one["control"]) for one in changes.values()] == [("slower", None), ("unclear", None)]


def test_an_alarm_needs_more_evidence_among_more_cases(fake_runs):
    old, new = (fake_runs.add({f"b{number}": 5 for number in range(10)}) for _ in range(2))
    case = new.rows[0].case
    calls = new.samples[case]

    def smallest_alarm():
        for permille in range(1000, 1100, 2):
            new.samples[case] = [call._replace(duration_ns=call.duration_ns * permille // 1000) for call in calls]
            changes = compare(OldRuns(old), new, Rules(threshold=0.001)).changes
            if any(change.row.case == case and change.change == "slower" for change in changes):
                return permille
        raise AssertionError("no slowdown raised an alarm")

    among_many = smallest_alarm()
    old.rows, new.rows = old.rows[:1], new.rows[:1]
    assert smallest_alarm() < among_many


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        *((10, status, "broke") for status in ("wrong", "failed", "unverified", "unavailable")),
        ("failed", "wrong", "broke"),
        ("unverified", "failed", "broke"),
        ("wrong", 10, "fixed"),
        ("failed", "failed", "same"),
        ("wrong", "failed", "unclear"),
    ],
)
def test_statuses(fake_runs, command, old, new, change):
    fake_runs.add({"inductor": old, "gone": 5}, trials=3)
    fake_runs.add({"inductor": new, "fresh": "unavailable"}, trials=3)
    _, changes = compared(command, status=3 if new == 10 else 1)  # A case that is gone is no pass.
    assert [changes[name]["change"] for name in ("inductor", "gone", "fresh")] == [change, "removed", "added"]
    assert changes["inductor"]["ratio"] is None


@pytest.mark.parametrize(
    ("difference", "warning", "change"),
    [
        (
            {"machine": {"name": "there", "cpu": "Slide rule"}},
            "The hardware differs (CPU Abacus → Slide rule)",
            "unclear",
        ),
        ({"identity": {"inputs": ["float32[1, 9, 8, 8]"]}}, "the inputs differ (float32[1, 3, 8, 8] → ", "unclear"),
        ({"plan": {"threads": 1}}, "differ in threads (2 → 1)", "removed"),
        ({"plan": {"quick": True}}, "is a quick run, so the runs are compared by status only", "same"),
        ({"kind": "check"}, "is a check run, so the runs are compared by status only", "same"),
        ({"finished": False}, "is an unfinished run, so the runs are compared by status only", "same"),
    ],
)
def test_times_that_cannot_be_compared_are_flagged(fake_runs, command, difference, warning, change):
    ids = fake_runs.add(trials=3).id, fake_runs.add({"inductor": 30}, trials=3, **difference).id
    status = 0 if difference == {"kind": "check"} else 3
    _, changes = compared(command, *ids, status=status)
    assert (changes["inductor"]["change"], changes["inductor"]["ratio"]) == (change, None)
    out = command("compare", *ids, status=status).out
    assert warning in out
    assert ("No regression found" in out) == (status == 0)
    command("compare", *ids, "--statuses-only", status=3 if change == "removed" or "finished" in difference else 0)


def test_a_run_under_heavy_load_gets_no_verdict(fake_runs, command):
    fake_runs.add()
    fake_runs.add({"inductor": 30}, rows={"inductor": {"verdict": "unclear", "rank": None}})
    assert "timing was disturbed" in compared(command, status=3)[1]["inductor"]["reason"]
    fake_runs.add({"inductor": 30})  # so the next night is set against the one before
    found, changes = compared(command, status=1)
    assert [changes[name]["old_run"] for name in ("inductor", "eager")] == [run.id for run in fake_runs.runs[:2]]
    assert "not timed in both runs" not in str(found["notes"])  # eager is there to be a control


@pytest.mark.parametrize("status", ["wrong", "failed"])
def test_a_break_stays_red_until_it_is_fixed_or_listed(fake_runs, command, tmp_path, status):
    fake_runs.add()
    for lead in ("Regression", "Wrong or failed"):
        fake_runs.add({"inductor": status})
        assert command("compare", "previous", "latest", status=1).out.startswith(lead)
    (tmp_path / "known.toml").write_text(f'[net]\ninductor = "{status}"')
    command("compare", "previous", "latest", "--expected", tmp_path / "known.toml")
    fake_runs.add({"new": status}, trials=3, plan={"threads": 1})
    command("compare", "previous", "latest", "--statuses-only", status=1)


def test_previous_is_the_last_run_that_has_each_case(fake_runs, command):
    first = fake_runs.add({"mine": 5})
    fake_runs.add(model="other", trials=3)
    second = fake_runs.add()
    fake_runs.add({"mine": 7})
    found, changes = compared(command, status=1)
    assert (found["old"], changes["mine"]["change"], changes["mine"]["old_run"]) == (second.id, "slower", first.id)
    assert f"net on mine: The old run is {first.id}." in found["notes"]
    command("publish")
    assert "Regression: 1 slower" in (fake_runs.reports / "index.html").read_text()


@pytest.mark.parametrize("damaged", ["run.json", "cases.parquet", "samples.parquet", None])
def test_a_newest_run_that_is_damaged_or_unfinished_is_not_passed_over(fake_runs, command, damaged):
    *_, newest = (fake_runs.add(trials=3) for _ in range(3))
    if damaged:
        (newest.folder / damaged).write_text("")
    else:
        newest.manifest.finished = False
        newest.save_manifest()
    assert "No regression" not in command("compare", "previous", "latest", "--statuses-only", status=3).out


def test_costs_and_versions_are_shown(fake_runs, command):
    fake_runs.add(rows={"inductor": {"graph_breaks": 0}})
    fake_runs.add(
        rows={"inductor": {"graph_breaks": 3, "build_s": 61.0, "run_memory_mb": 250.0, "error": 2e-6}}, **UPGRADE
    )
    found, changes = compared(command)
    assert found["versions"]["torch"] == {"old": "2.14.1", "new": "2.15.0"}
    assert (changes["inductor"]["old"]["graph_breaks"], changes["inductor"]["new"]["graph_breaks"]) == (0, 3)
    outs = [
        command("compare", "previous", "latest", flag).out for flag in ("--markdown", f"--reports={fake_runs.reports}")
    ]
    for out in (*outs, next(fake_runs.reports.glob("*-to-*.html")).read_text()):
        assert all(part in out for part in ("0 → 3", "30.1 → 61.0", "100 → 250", "1.0e-07 → 2.0e-06", "2.15.0"))


def test_known_failures_pass_until_they_are_fixed(fake_runs, command, tmp_path):
    (file := tmp_path / "expected.toml").write_bytes(b'\xef\xbb\xbf[net]\r\ninductor = "failed"\r\ntpyo = "wrong"\r\n')
    flags = ("previous", "latest", "--expected", file)
    fake_runs.add()
    fake_runs.add({"inductor": "failed"})
    found, changes = compared(command, *flags)
    assert (changes["inductor"]["change"], changes["inductor"]["expected"]) == ("broke", True)
    assert found["warnings"] == ["net on tpyo is expected to be wrong, but the new run has no such row."]
    fake_runs.add({"inductor": "wrong"})
    compared(command, *flags, status=1)
    for _ in range(2):  # and again the night after
        fake_runs.add()
        assert "net on inductor is expected to be failed, but has been fixed" in command("compare", *flags).out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[net", "is not TOML"),
        ('net = "failed"', "must be a model's table"),
        ('[net]\ntvm = "broken"', 'net.tvm is "broken"'),
    ],
)
def test_a_bad_file_of_statuses_is_refused(command, tmp_path, content, message):
    (tmp_path / "e.toml").write_text(content)
    assert message in command("compare", "a", "b", "--expected", tmp_path / "e.toml", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["latest"], "takes OLD and NEW"),
        (["nothing", "latest"], "unknown run 'nothing'"),
        (["previous", "latest"], "precedes"),
        (["latest", "latest", "--threshold=5"], "--threshold '5'"),
        (["latest", "latest", "--json", "--markdown"], "choose one"),
    ],
)
def test_bad_arguments(fake_runs, command, arguments, message):
    fake_runs.add(trials=3)
    assert message in command("compare", *arguments, status=2).err


def test_since_names_the_runs_around_each_change(fake_runs, command):
    ids = [
        fake_runs.add({"tvm": 8}).id,
        fake_runs.add({"tvm": "failed", "inductor": 14}).id,  # both pass
        fake_runs.add({"tvm": 8}, pace=1.3).id,
        fake_runs.add({"tvm": 8}).id,
        fake_runs.add({"tvm": 8, "inductor": 30}, machine={"name": "there"}).id,
        fake_runs.add({"tvm": 8, "inductor": 12}, **UPGRADE).id,
        fake_runs.add({"tvm": "wrong", "inductor": 12}, kind="check", **UPGRADE).id,
        fake_runs.add({"tvm": "wrong", "inductor": 12}, **UPGRADE).id,
    ]
    _, changes = compared(command, "--since", ids[0], status=1)
    slower, broke = changes["inductor"], changes["tvm"]
    assert (slower["last_good"], slower["first_bad"]) == (ids[3], ids[5])
    assert slower["versions"]["torch"] == {"old": "2.14.1", "new": "2.15.0"}
    assert slower["torch_commits"] == {"old": "a" * 40, "new": "b" * 40}
    assert (broke["last_good"], broke["first_bad"], broke["versions"]) == (ids[5], ids[6], {})
    assert "first_bad" not in changes["eager"]
    assert f"pytorch/compare/{'a' * 40}...{'b' * 40}" in command("compare", "--since", ids[0], status=1).out
    assert "is later than" in command("compare", "--since", ids[3], ids[0], status=2).err


def add_unsupported(fake_runs, *backends):
    reason = "torchderby does not support torch 2.15.0, which lacks torch._C._aoti."
    row = {"cause": UNSUPPORTED_VERSION, "reason": reason, "public_reason": reason, "stage": None, "symptom": None}
    return fake_runs.add(dict.fromkeys(backends, "unavailable"), rows=dict.fromkeys(backends, row), **UPGRADE)


def test_an_unsupported_version_is_no_regression_in_any_output(fake_runs, command):
    fake_runs.add()
    new = add_unsupported(fake_runs, "inductor")
    found, changes = compared(command, status=3)
    assert found["obstacles"] == ["a version that torchderby does not support"]
    assert (changes["inductor"]["change"], changes["eager"]["change"]) == ("unclear", "same")
    flags = ("--markdown", "--statuses-only", f"--reports={fake_runs.reports}")
    outs = [command("compare", "previous", "latest", flag, status=3).out for flag in flags]
    outs.append(command("compare", "--since", fake_runs.runs[0].id, status=3).out)
    command("publish")
    pages = (next(fake_runs.reports.glob("*-to-*.html")), fake_runs.reports / new.id / "changes.html")
    for out in (changes["inductor"]["reason"], *outs, *(page.read_text().partition("<main>")[2] for page in pages)):
        assert "could not be judged" in out
        assert "torchderby does not support torch 2.15.0" in out
        assert not any(word in out for word in ("Regression", "broke", "went from", "first bad"))


def test_an_unsupported_version_keeps_the_gate_from_passing_until_it_is_listed(fake_runs, command, tmp_path):
    add_unsupported(fake_runs, "inductor")
    add_unsupported(fake_runs, "inductor", "tvm")
    _, changes = compared(command, status=3)
    assert (changes["inductor"]["change"], changes["tvm"]["change"]) == ("unclear", "added")
    assert "No verdict for net on tvm, net on inductor." in command("compare", "previous", "latest", status=3).out
    (tmp_path / "known.toml").write_text('[net]\ninductor = "unavailable"\ntvm = "unavailable"')
    compared(command, "previous", "latest", "--expected", tmp_path / "known.toml")


def test_an_unsupported_version_hides_no_other_regression(fake_runs, command):
    fake_runs.add({"tvm": 5})
    fake_runs.add({"inductor": "unavailable", "tvm": "failed"}, rows={"inductor": {"cause": UNSUPPORTED_VERSION}})
    _, changes = compared(command, status=1)
    assert (changes["inductor"]["change"], changes["tvm"]["change"]) == ("unclear", "broke")


def test_a_run_with_an_unsupported_version_is_skipped_for_that_case(fake_runs, command):
    good, unsupported = fake_runs.add().id, add_unsupported(fake_runs, "inductor").id
    slower = fake_runs.add({"inductor": 13}, **UPGRADE).id
    change = compared(command, status=1)[1]["inductor"]
    assert (change["change"], change["old_run"]) == ("slower", good)
    assert compared(command, unsupported, slower, status=3)[1]["inductor"]["change"] == "unclear"
    compared(command, unsupported, slower, "--statuses-only")
    add_unsupported(fake_runs, "inductor")
    failed = fake_runs.add({"inductor": "failed"}, **UPGRADE).id
    change = compared(command, "--since", good, status=1)[1]["inductor"]
    assert (change["last_good"], change["first_bad"]) == (slower, failed)


def test_users_text_stays_text_in_markdown(fake_runs, command):
    name, reason = "=a|b <img src=x> *c* `d` \\", "[e](f) <script> &amp; ~~g~~ $h$ @you #1\n# title"
    fake_runs.add(model=name)
    fake_runs.add({"inductor": "failed"}, model=name, rows={"inductor": {"reason": reason}})
    out = command("compare", "previous", "latest", "--markdown", "--include-private", status=1).out
    inlines = [token for token in MarkdownIt().enable(["table", "strikethrough"]).parse(out) if token.children]
    assert {child.type for token in inlines for child in token.children} == {"text"}
    texts = [token.children[0].content.replace("\u200b", "") for token in inlines]
    assert f"{name} on inductor" in texts
    assert any(text.endswith(reason.replace("\n", " ")) for text in texts)
    assert "@you" not in out


def test_a_build_that_stops_building_broke(fake_runs, command):
    built, failed = (fake_runs.add({"coreml": status}).id for status in ("built", "failed"))
    for old, new, change, status in ((built, failed, "broke", 1), (failed, built, "fixed", 0)):
        changes = command.json("compare", old, new, status=status)["changes"]
        assert [one["change"] for one in changes if one["backend"] == "coreml"] == [change]


def test_eager_that_was_channels_last_is_no_regression_and_no_control(fake_runs, command):
    fake_runs.add(format_version=6)
    fake_runs.add({"eager": 30, "eager:channels-last": 20})
    _, changes = compared(command, status=3)
    assert (changes["eager"]["change"], changes["eager"]["ratio"]) == ("unclear", None)
    assert "eager:channels-last" in changes["eager"]["reason"]
    assert (changes["inductor"]["control"], changes["inductor"]["ratio"]) == ("yardstick", pytest.approx(1, abs=0.03))
    steps = history.series(list(map(history.record, fake_runs.runs)))
    assert [len(steps["here", f"net/{name}/t2"]) for name in ("eager", "eager:channels-last")] == [1, 2]


@pytest.mark.parametrize(
    ("new", "said"),
    [
        ({"gpu": {"driver": "590.1"}}, "since driver changed"),
        ({"torch": {"cudnn": 92000}}, "since cudnn changed"),
        ({"gpu": {"power_limit_w": 400}}, "GPU power limit in W 700 → 400"),
    ],
)
def test_a_change_beneath_eager_on_a_gpu_is_noticed(fake_runs, command, new, said):
    old = {"plan": {"device": "cuda"}, "gpu": {"driver": "580.1", "power_limit_w": 700}, "torch": {"cudnn": 91900}}
    fake_runs.add(yardstick=False, **old)
    fake_runs.add(yardstick=False, **{key: value | new.get(key, {}) for key, value in old.items()})
    assert said in command("compare", "previous", "latest", status=3).out
