"""The commands for local tests: `demo`, and `hub`, which serves a directory as a Hub."""

import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Option

from scanner.cli import options
from scanner.cli.embed import load_base, print_summary
from scanner.cli.evidence import run_and_print_export
from scanner.cli.options import UsageError
from scanner.cli.output import print_lines, print_stderr
from scanner.cli.scan import run_and_print_scan
from scanner.evidence.planning import ExportOptions
from watermarking.files import require_unused_path


def run_demo(
    directory: options.OptionalOutputDirectoryOption = None,
    use_images: Annotated[
        bool, Option("--images", help="Use a small image model, which the first run trains.")
    ] = False,
    base: Annotated[
        str | None, Option(metavar="ID", help="A text base model. Default: flan-t5-small.")
    ] = None,
    device: options.DeviceOption = None,
) -> None:
    """Mark an adapter, steal it, scan a local Hub and write the evidence. Takes a few minutes."""
    if base and use_images:
        raise UsageError("--base names a text model, and cannot be combined with --images")
    directory = (directory or Path(tempfile.mkdtemp(prefix="loraguard-demo-"))).resolve()
    require_unused_path(directory)
    try:
        _run_steps(directory, use_images, base, device)
    except KeyboardInterrupt:
        # A staging directory cannot be used, since the demo prints its paths.
        shutil.rmtree(directory, ignore_errors=True)
        raise


def _run_steps(directory: Path, use_images: bool, base: str | None, device: str | None) -> None:
    from scanner.demo.scenario import REPORTED_REPO, Demo

    demo = Demo(directory, use_images, device)
    print_lines("1. Training small adapters: the owner's, and other people's")
    demo.train_adapters(base, load_base)
    print_lines("", "2. Marking the owner's adapter")
    print_summary(demo.mark_adapter(), demo.key_path, demo.marked_path)
    print_lines("", "3. Publishing stolen and innocent adapters")
    demo.publish_adapters()
    print_lines("", "4. Scanning the local Hub")
    with demo.serve_hub() as settings:
        run_and_print_scan(settings)
        match_id = demo.check_matches()
        print_lines("Every stolen copy matched with its true operation, and no innocent one did.")
        print_lines("", f"5. Writing the evidence against {REPORTED_REPO}")
        run_and_print_export(settings, match_id, directory / "evidence", ExportOptions())


def serve_hub(
    directory: Annotated[Path, Argument(help="Contains account/repo/ subdirectories.")],
    port: options.PortOption = 8765,
    quota_window: Annotated[
        int | None,
        Option(min=1, metavar="SECONDS", help="Enforce quotas. The Hub's window is 300."),
    ] = None,
    faults: Annotated[
        float, Option(min=0, max=1, metavar="FRACTION", help="The request failure rate.")
    ] = 0,
) -> None:
    """Serve DIRECTORY/account/repo/ as a Hub on loopback, for testing."""
    from scanner.demo.hub.faults import FaultConfig
    from scanner.demo.hub.rate_limits import Quotas
    from scanner.demo.hub.repos import list_misnamed_directories
    from scanner.demo.hub.server import create_app
    from scanner.http_server import serve_in_thread

    # A normal exit deletes the temporary copies of earlier commits' files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quotas = Quotas(window_seconds=quota_window) if quota_window else None
    with (
        serve_in_thread(create_app(directory, quotas, FaultConfig(faults)), port) as url,
        suppress(KeyboardInterrupt),
    ):
        print_lines(f"Serving {directory} at {url}")
        for path in list_misnamed_directories(directory):
            print_stderr(f"Not served, since its name is not a valid Hub id: {path}")
        Event().wait()
