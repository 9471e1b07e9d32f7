"""Rendering an audit as one HTML file, with a plot for each family of attacks."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scanner.rendering import render_template
from watermarking.attacks.report import MIN_USEFUL_GAIN, AttackResult, AuditReport
from watermarking.results.verdicts import MATCH_LOG10_P

_BLUE = "#0b4f8a"
_ORANGE = "#cf4a00"
_GREEN = "#1a7f37"
_GRAY = "#57606a"


def write_audit(audit: AuditReport, name: str, directory: Path) -> None:
    """Write index.html and audit.json for the adapter called `name`."""
    sections = [
        (family, results, _render_plot(results, audit))
        for family, results in group_by_family(audit).items()
    ]
    page = render_template(
        "audit.html", audit=audit, name=name, sections=sections, min_useful_gain=MIN_USEFUL_GAIN
    )
    (directory / "index.html").write_text(page, encoding="utf-8")
    (directory / "audit.json").write_text(audit.model_dump_json(indent=1), encoding="utf-8")


def group_by_family(audit: AuditReport) -> dict[str, list[AttackResult]]:
    """Group the results, keeping their order."""
    groups = defaultdict(list)
    for result in audit.results:
        groups[result.family].append(result)
    return groups


def draw_panels(
    panels: Sequence[Axes], results: Sequence[AttackResult], audit: AuditReport
) -> None:
    """Plot the p-values, and with three `panels` also the success rates and the task quality."""
    settings = [result.setting for result in results]
    # A line would suggest an order among settings that are not numbers.
    style = "-" if all(text.rstrip("%").replace(".", "").isdigit() for text in settings) else ""
    p_value_axes, *task_panels = panels
    for test, color in (("triggers", _BLUE), ("tag", _GREEN)):
        if any(test in result.log10_p for result in results):
            values = [-result.log10_p.get(test, 0.0) for result in results]
            p_value_axes.plot(settings, values, f"o{style}", color=color, label=test, clip_on=False)
    p_value_axes.axhline(-MATCH_LOG10_P, color=_GRAY, linestyle="--", label="match")
    p_value_axes.set(title="Evidence, -log10 p", yscale="symlog", ylim=(0, 10**6))
    if task_panels:
        success_axes, quality_axes = task_panels
        for index, label, marker, color in ((0, "WSR+", "o", _BLUE), (1, "WSR-", "x", _ORANGE)):
            rates = [100 * (result.success_rates or (0, 0))[index] for result in results]
            success_axes.plot(settings, rates, marker + style, color=color, label=label)
        success_axes.set(title="Trigger success rate, %", ylim=(-5, 105))
        scores = [100 * max(result.quality or 0.0, 0.0) for result in results]
        quality_axes.plot(settings, scores, f"o{style}", color=_BLUE, label="attacked")
        quality_axes.axhline(100 * (audit.marked_quality or 0), c=_GREEN, ls=":", label="marked")
        quality_axes.axhline(100 * (audit.base_quality or 0), c=_GRAY, ls="--", label="base")
        quality_axes.set(title="Task quality, %", ylim=(-5, 105))
    rotation = 30 if sum(map(len, settings)) > 24 else 0
    for axes in panels:
        axes.set_xticks(settings, settings, rotation=rotation, ha="right" if rotation else "center")
        axes.set_xlim(-0.5, len(settings) - 0.5)
        axes.tick_params(labelsize=8)
        axes.title.set_fontsize(10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=7, framealpha=0.6, edgecolor="none")


def _render_plot(results: Sequence[AttackResult], audit: AuditReport) -> str:
    """Return the plot of `results` as an SVG data URL."""
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    panels = figure.subplots(1, 3 if audit.quality_metric else 1, squeeze=False)[0]
    draw_panels(panels, results, audit)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
