import io
import re
from xml.etree import ElementTree

import pytest
from rich.console import Console

from harness.core.rows import Row
from harness.report import answers, charts, next_steps, page, plotting, terminal
from harness.results import runs
from tests.fake_runs import manifest_of


def row(backend, speedup=None, verdict="faster", model="net", status="ok", **fields):
    if speedup:
        times = {"latency_ms": 10 / speedup[1], "baseline": f"{model}/eager", "verdict": verdict}
        fields |= times | dict(zip(("speedup_low", "speedup", "speedup_high"), speedup, strict=True))
    axes = {"device": "cpu", "precision": "fp32", "batch": 1, "size": "8x8", "threads": 2, "machine": "here"}
    fields |= {"public_reason": fields.get("reason"), "public_note": fields.get("note")}
    return Row(case=f"{model}/{backend}", model=model, backend=backend, status=status, **axes, **fields)


def stored(folder, rows, quick=False):
    plan = {"backends": [{"name": "eager", "version": "2.99"}], "quick": quick, "budget_s": 0}
    identity = {"file": None, "weights": "synthetic"}
    manifest = manifest_of(rows[0].model, [], identity=identity, command=None, plan=plan, torch={"commit": "abc"})
    run = runs.store_new(folder, manifest, {})
    run.put(*rows)
    return run


EAGER = row("eager", (1, 1, 1), "same", rank=3)
CLOSE = {"rank": 1, "vs_fastest_low": 0.9, "vs_fastest_high": 1.02}


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (
            [EAGER, row("a", (1.1, 1.2, 1.3), rank=2), row("b", (1.57, 1.62, 1.68), rank=1)],
            "b is fastest and correct, 1.62× eager (95% interval 1.57 to 1.68)",
        ),
        (
            [EAGER, row("a", (1.4, 1.5, 1.6), **CLOSE), row("b", (1.57, 1.62, 1.68), rank=1)],
            "the fastest is not settled; b is correct and leads, 1.62× eager (95% interval 1.57 to 1.68), "
            "but a is 0.90 to 1.02× b",
        ),
        (
            [row("eager", (1, 1, 1), "same", rank=1), row("a", (0.98, 0.99, 1.02), **CLOSE | {"vs_fastest_low": 0.98})],
            "eager and a are correct and tie for first; a is 0.98 to 1.02× eager",
        ),
        (
            [
                row("eager", (1, 1, 1), rank=1),
                row("a", (0.4, 0.5, 0.6), rank=2),
                row("b", (8, 9, 10), None, status="unverified"),
            ],
            "eager is fastest and correct; next is a, 0.50× eager (95% interval 0.40 to 0.60)",
        ),
        ([EAGER, row("a", status="wrong"), row("b", status="failed")], "only eager is correct; a is wrong; b failed"),
        (
            [EAGER, row("tvm", (1.5, 1.6, 1.7), rank=1, recipe="rewrites+kernels"), row("a", (2, 3, 4), "unclear")],
            "tvm with torchderby's kernels is fastest and correct, 1.60× eager (95% interval 1.50 to 1.70); "
            "a is correct, but could not be timed",
        ),
        (
            [EAGER, row("tvm:stock", (1.5, 1.6, 1.7), rank=1)],
            "tvm:stock is fastest and correct, 1.60× eager (95% interval 1.50 to 1.70)",
        ),
        ([row("eager", status="unverified")], "no backend was shown to be correct"),
        (
            [row("eager", (1, 1, 1), "unclear"), row("a", (2, 3, 4), "unclear")],
            "a and eager are correct, but the timing was too disturbed to say which is fastest",
        ),
    ],
)
def test_the_answer_claims_only_what_was_shown(tmp_path, rows, sentence):
    assert answers.sentences(stored(tmp_path, rows)) == [f"net: {sentence}"]


def test_a_quick_run_names_no_winner(tmp_path):
    run = stored(tmp_path, [row("eager", (1, 1, 1), None), row("a", (2, 3, 4), None)], quick=True)
    assert answers.sentences(run) == ["net: a and eager are correct; a quick run gives no verdict on speed"]


def test_the_page_stands_alone_with_the_answer_on_top(tmp_path):
    failed = row("b", status="failed", stage="compile", symptom="crash", reason="It fell over.", log="b.log")
    run = stored(tmp_path, [EAGER, row("a", (1.57, 1.62, 1.68), rank=1, note="The schedules are ours."), failed])
    (run.folder / "b.log").write_text("the last words")
    html = page.write([run], tmp_path / "reports", private=True).read_text()
    parts = [
        "a is fastest and correct",
        "<table",
        "<figure",
        "It fell over.",
        "the last words",
        "synthetic",
        "<dd>2.99",
    ]
    assert sorted(parts, key=html.index) == parts
    assert "The schedules are ours." in html
    assert not re.findall(r'src="|<link(?![^>]*"data:)|url\((?!#)|https?://', html)


def test_users_text_stays_text(tmp_path):
    name = r"<script>[/bold]$\frac$"
    rows = [
        row("eager", (1, 1, 1), "same", name, rank=2),
        row(name, (2, 3, 4), model=name, rank=1, reason="\x1b[2J<b>"),
    ]
    run = stored(tmp_path, rows)
    path = page.write([run], tmp_path / "reports")
    assert path.read_text().count("<script>") == 1
    assert "2J&lt;b&gt;" in path.read_text()
    assert r"&lt;script&gt;[/bold]$\frac$</text>" in path.read_text()
    (image,) = plotting.write(run, ["speedups"], ["svg"], tmp_path / "reports")
    assert name in ElementTree.parse(image).getroot().itertext()
    terminal.show(run, Console(file=(screen := io.StringIO())))
    assert f"{name}: {name} is fastest" in screen.getvalue()
    assert "\x1b" not in screen.getvalue()


@pytest.mark.parametrize(
    ("speedup", "verdict", "text"),
    [
        ((1.25, 2, 5), "faster", "pays off after 6,000 calls (3,800 to 15,000)"),  # 30 s, at 5 ms a call
        ((0.9, 2, 5), "unclear", "was not shown to be faster than eager"),
        ((0.4, 0.5, 0.6), "slower", "never pays off: it is slower than eager"),
    ],
)
def test_when_a_build_pays_off(speedup, verdict, text):
    eager = row("eager", (1, 1, 1), build_s=1.0)
    assert charts.payoff(row("a", speedup, verdict, build_s=31.0), [eager]) == text


def test_a_run_from_python_gets_a_command(tmp_path):
    command = "torchderby run net --backend eager --device cpu --threads 2 --batch 1 --size 8x8 --quick"
    assert next_steps.repeat(stored(tmp_path, [EAGER], quick=True)) == command


def test_the_summary_leads_with_the_answer_and_says_each_thing_once(tmp_path):
    absent = [row("tensorrt", model=model, status="unavailable", reason="No GPU.") for model in ("net", "other")]
    run = stored(tmp_path, [EAGER, row("a", (1.57, 1.62, 1.68), rank=1), *absent])
    terminal.show(run, Console(file=(screen := io.StringIO()), width=100))
    assert screen.getvalue().strip().startswith("net: a is fastest and correct")
    assert [line for line in screen.getvalue().splitlines() if "tensorrt" in line] == [
        "tensorrt is unavailable: No GPU."
    ]


def test_a_log_is_plain_text_and_opens_at_the_error(tmp_path):
    failed = row("b", status="failed", stage="compile", symptom="error", reason="It fell over.", log="b.log")
    run = stored(tmp_path, [EAGER, failed])
    lines = ["\x1b[32mfine\x1b[0m"] * 500 + ["\x1b[31mValueError: no such kernel\x1b[0m"] + ["cleaning up"] * 500
    (run.folder / "b.log").write_text("\n".join(lines))
    path = page.write([run], tmp_path / "reports", private=True)
    shown = re.search(r"Log, at line 501</summary><pre[^>]*>(.*?)</pre>", path.read_text(), re.DOTALL)[1]
    assert shown.startswith("fine\n" * 6 + "<mark>ValueError: no such kernel</mark>\ncleaning up")
    assert "\x1b" not in next(path.parent.glob("logs/*")).read_text()
    assert "torchderby explain net --device cpu" in path.read_text()


def test_a_row_stays_on_one_line_in_a_log(fake_runs, command):
    fake_runs.add({"a-backend-with-a-very-long-name": 5})
    lines = [line.split() for line in command("report").out.splitlines()]
    assert any(line[:2] == ["a-backend-with-a-very-long-name", "ok"] and line[-1] == "100" for line in lines)
