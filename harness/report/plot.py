"""Speed-ups with their intervals, as SVG."""

import io
import warnings
from typing import Any

from harness.report import answers, cells
from harness.store.runs import Run

_INK, _FASTER, _SLOWER, _UNDECIDED = "#1c2430", "#0b6bb5", "#c2570c", "#6b7280"
_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "torchderby", "font.size": 10, "text.color": _INK}
_TICKS = (0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 100, 1000)


def speedups(run: Run) -> bytes | None:
    """None if nothing was compared with the baseline. Only correct backends get a mark."""
    marked = [row for row in run.rows if row.speedup and row.status == "ok" and row.case != row.baseline]
    if not marked:
        return None
    import matplotlib  # slow to import, and a check draws nothing
    from matplotlib.figure import Figure

    baseline = run.info["plan"]["backends"][0]["name"]
    models = {
        model: contestants
        for model, rows in answers.by_model(run).items()
        if (contestants := [row for row in rows if row.backend != baseline])
    }
    ends = [1.0, *(end for row in marked for end in (row.speedup, row.speedup_low, row.speedup_high) if end)]
    low, high = min(ends) / 1.15, max(ends) * 1.15
    heights = [len(rows) + 0.4 for rows in models.values()]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure = Figure(figsize=(8, 0.6 + 0.27 * sum(heights) + 0.35 * len(models)), layout="constrained")
        panels = figure.subplots(len(models), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (model, rows) in zip(panels, models.items(), strict=True):
            axes.set_title(model[:70], loc="left", fontweight="bold", fontsize=11)
            axes.axvline(1, color=_INK, linewidth=0.9)
            for place, row in enumerate(rows):
                colour = {"faster": _FASTER, "slower": _SLOWER}.get(row.verdict or "", _UNDECIDED)
                if row in marked:
                    axes.plot([row.speedup_low, row.speedup_high], [place] * 2, "|-", color=colour, linewidth=2)
                    axes.plot(row.speedup, place, "o", color=colour)
                label = cells.speedup(row) if row in marked else row.status
                axes.text(1.02, place, label, transform=axes.get_yaxis_transform(), va="center", color=colour)
            axes.set_yticks(range(len(rows)), [row.backend[:30] for row in rows])
            axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.3, -0.7))
            axes.tick_params(which="both", length=0)
            axes.grid(axis="x", color="#e5e7eb")
            axes.spines[:].set_visible(False)
        ticks = [tick for tick in _TICKS if low <= tick <= high and (high / low < 30 or f"{tick:e}".startswith("1.0"))]
        panels[-1].set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        panels[-1].minorticks_off()
        panels[-1].set_xlabel(f"speed-up over {baseline}, with 95% interval (further right is faster)")
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return image.getvalue()
