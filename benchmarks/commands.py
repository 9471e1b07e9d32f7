"""Compare the latency of the fast commands with importing torch, for several registry sizes.

python -m benchmarks.commands
"""

import os
import subprocess
import sys
from statistics import median

from benchmarks import common, portal


def measure_command(command, home):
    """Return the median duration of `command` in seconds, after one warm-up run."""
    environment = os.environ | {"LORAGUARD_HOME": str(home)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    options = {"env": environment, "capture_output": True, "check": True}
    durations = [common.measure_seconds(subprocess.run, command, **options) for _ in range(6)]
    return round(median(durations[1:]), 3)


def main():
    directory = common.create_temporary_directory()
    key_path = portal.publish_marked_copy(directory)
    baseline = measure_command([sys.executable, "-c", "import torch, transformers"], directory)
    common.print_json({"import torch, transformers": baseline})
    commands = (["--help"], ["register", key_path, "--owner", "Owner"], ["status"], ["matches"])
    with common.run_server("hub", directory / "hub") as hub_url:
        for result_count in (0, 100_000, 1_000_000):
            home = directory / f"home-{result_count}"
            portal.create_home(home, hub_url, key_path)
            portal.insert_results(home, result_count)
            row = {"results": result_count}
            for arguments in commands:
                row[arguments[0]] = measure_command([common.COMMAND, *arguments], home)
            common.print_json(row)


if __name__ == "__main__":
    main()
