"""Every script in benchmarks/ and examples/ imports, and builds its argument parser."""

import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = [
    path for name in ("benchmarks", "examples") for path in sorted(ROOT.glob(f"{name}/*.py"))
]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_script_imports_and_prints_usage(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    module = import_module(f"{script.parent.name}.{script.stem}")
    assert Path(module.__file__) == script
    if "ArgumentParser(" in script.read_text(encoding="utf-8"):
        monkeypatch.setattr(sys, "argv", [str(script), "--help"])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(script), run_name="__main__")
        assert exit_info.value.code == 0
        assert capsys.readouterr().out.startswith("usage:")
