import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // int(workers))))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

pytest_plugins = [
    "fixtures.bases",
    "fixtures.demo",
    "fixtures.hubs",
    "fixtures.tags",
    "fixtures.evidence",
    "fixtures.pipelines",
    "fixtures.portals",
    "fixtures.receivers",
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own state, and no crawl can leave loopback."""
    for name in list(os.environ):
        if name.startswith("LORAGUARD_") and name != "LORAGUARD_REFERENCE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("LORAGUARD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LORAGUARD_HUB", "http://127.0.0.1:1")
    return tmp_path / "home"


@pytest.fixture(scope="session")
def reference():
    directory = Path(os.environ.get("LORAGUARD_REFERENCE", ""))
    if not (directory / "adapters").is_dir():
        pytest.skip("LORAGUARD_REFERENCE does not name a directory of published adapters")
    return directory
