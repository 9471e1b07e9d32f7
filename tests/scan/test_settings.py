"""Loading settings from options, the environment and the settings file."""

import os

import pytest

from scanner.settings import load_settings
from watermarking.errors import LoraGuardError


def test_options_override_environment_which_overrides_file(home, monkeypatch):
    home.mkdir()
    lines = [
        "Downloads = 7",
        "",
        "cache-gib = 1",
        "sweep_days = 2",
        'vault_key = "k"',
        "[bases]",
        '"a/B" = "c"',
    ]
    (home / "loraguard.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    monkeypatch.setenv("LORAGUARD_CACHE_GIB", "3")
    monkeypatch.setenv("LORAGUARD_SWEEP_DAYS", "4")
    settings = load_settings(sweep_days=5)
    assert (settings.downloads, settings.cache_gib, settings.sweep_days) == (7, 3, 5)
    assert (settings.vault_path, settings.bases) == (home / "k", {"a/B": "c"})


def test_environment_variables_take_json_for_lists_and_tables(monkeypatch):
    monkeypatch.setenv("loraguard_allowed_bases", '["google/*"]')
    monkeypatch.setenv("LORAGUARD_BASES", '{"a/B": "c"}')
    monkeypatch.setenv("LORAGUARD_DOWNLOADS", "")
    settings = load_settings()
    assert (settings.allowed_bases, settings.bases, settings.downloads) == (
        ("google/*",),
        {"a/B": "c"},
        4,
    )
    monkeypatch.setenv("LORAGUARD_ALLOWED_BASES", "google/*")
    with pytest.raises(LoraGuardError, match="LORAGUARD_ALLOWED_BASES must be JSON"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("downlods = 1", "downlods, which is no setting"),
        ("downloads = 0", "downloads"),
        ("=", "line 1"),
    ],
)
def test_invalid_settings_file_error_names_file_and_field(tmp_path, monkeypatch, text, message):
    (tmp_path / "mine.toml").write_text(text)
    monkeypatch.setenv("LORAGUARD_SETTINGS", os.fspath(tmp_path / "mine.toml"))
    with pytest.raises(LoraGuardError, match=f"mine.toml.*{message}"):
        load_settings()
