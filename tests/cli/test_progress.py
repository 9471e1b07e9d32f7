"""Display of progress reports, on a terminal and in a log."""

import sys

from scanner.cli.output import display_progress, print_stderr
from watermarking.progress import report_progress

ERASE_LINE = "\r\x1b[K"


def test_log_omits_transient_reports_and_most_steps(capsys):
    with display_progress():
        report_progress("Hashing", transient=True)
        report_progress("Calibrating")
        for step in range(1, 101):
            report_progress("Training", step, 100)
    assert capsys.readouterr() == (
        "",
        "Calibrating\nTraining (step 50 of 100)\nTraining (step 100 of 100)\n",
    )


def test_terminal_status_line_is_escaped_and_cleared(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with display_progress():
        report_progress("Hashing \x1b[2J", transient=True)
        print_stderr("A warning")
        report_progress("Training", 5, 10)
    _, status, warning, bar, remainder = capsys.readouterr().err.split(ERASE_LINE)
    assert (status, warning, remainder) == ("Hashing \\x1b[2J\r", "A warning\n", "")
    assert bar.startswith("[##########          ] ") and bar.endswith(" Training\r")
