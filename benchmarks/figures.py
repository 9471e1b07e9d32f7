"""Generate the documentation's comparison tables and plots from other benchmarks' results.

python -m benchmarks.figures PAPER_RESULTS AUDIT_DIRECTORY --out docs
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.common import print_table_header, print_table_row
from benchmarks.paper import MERGE_COUNTS
from scanner.audit_page import draw_panels, group_by_family
from watermarking.attacks.report import AuditReport

OPERATIONS = {"addition": "WSR+", "negation": "WSR-"}
PUBLISHED_WSR = {"addition": {3: 100, 9: 100}, "negation": {3: 100, 9: 68.33}}
"""On flan-t5-large, from the paper's Table 1 and section 5.3."""

PLOT_LABELS = {
    ("strong", 2): "Ours, strong, Way 2",
    ("strong", 1): "Ours, strong, Way 1",
    ("default", 2): "Ours, default",
    ("paper", 1): "The paper's method",
    ("badnets", 2): "BadNets",
}


def compute_mean_wsr(runs, operation):
    """Map the number of other adapters to the mean WSR over `runs`."""
    return {
        merge["others"]: fmean(run["merges"][index][operation]["wsr"] for run in runs)
        for index, merge in enumerate(runs[0]["merges"])
    }


def print_comparison_table(run_groups):
    columns = (f"WSR+ / WSR-, {count} others" for count in MERGE_COUNTS)
    print_table_header("Run", "Keys", "Accuracy", *columns, "Merges detected", "False matches")
    for name, runs in run_groups.items():
        added, negated = (compute_mean_wsr(runs, operation) for operation in OPERATIONS)
        merges = [merge for run in runs for merge in run["merges"]]
        cells = [merge[operation] for merge in merges for operation in OPERATIONS]
        false_matches = [run["false_matches"] for run in runs if "false_matches" in run]
        print_table_row(
            " ".join(map(str, name)),
            len(runs),
            ", ".join(f"{run['accuracy'][1] - run['accuracy'][0]:+.2f}" for run in runs),
            *(f"{added[count]:.1f} / {negated[count]:.1f}" for count in added),
            " of ".join(str(sum(cell[key] for cell in cells)) for key in ("detected", "suspects")),
            " of ".join(str(sum(column)) for column in zip(*false_matches, strict=True)),
        )


def plot_merges(run_groups, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (operation, title) in zip(figure.subplots(1, 2), OPERATIONS.items(), strict=True):
        for name, label in PLOT_LABELS.items():
            if runs := run_groups.get(("flan", *name)):
                points = zip(*compute_mean_wsr(runs, operation).items(), strict=True)
                axes.plot(*points, "o-", label=label)
        points = zip(*PUBLISHED_WSR[operation].items(), strict=True)
        axes.plot(*points, "k*", markersize=11, label="As published, on flan-t5-large")
        axes.set(title=f"{title}, %", xlabel="Other adapters", xticks=MERGE_COUNTS, ylim=(-5, 105))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def plot_audit(report, path):
    families = [item for item in group_by_family(report).items() if len(item[1]) > 1]
    figure = Figure(figsize=(9, 2.5 * len(families)), layout="constrained")
    for subfigure, (title, results) in zip(figure.subfigures(len(families)), families, strict=True):
        subfigure.suptitle(title, x=0.01, ha="left", weight="bold")
        draw_panels(subfigure.subplots(1, 3), results, report)
    figure.savefig(path, dpi=85)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("audit", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    run_groups = defaultdict(list)
    for path in sorted(options.results.glob("*.json")):
        run = json.loads(path.read_text())
        run_groups[run["model"], run["mark"], run["way"]].append(run)
    print_comparison_table(run_groups)
    plot_merges(run_groups, options.out / "merges.png")
    report = AuditReport.model_validate_json((options.audit / "audit.json").read_bytes())
    plot_audit(report, options.out / "attacks.png")


if __name__ == "__main__":
    main()
