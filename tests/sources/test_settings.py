"""The precedence, the spellings and the errors of settings."""

import pytest

from scanner.settings import Settings, SettingsError, load_settings


@pytest.fixture
def settings_path(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAGUARD_SETTINGS", str(tmp_path / "settings.toml"))
    return tmp_path / "settings.toml"


def test_every_setting_has_description():
    assert [name for name, field in Settings.model_fields.items() if not field.description] == []


def test_option_overrides_variable_and_variable_overrides_file(settings_path, monkeypatch):
    lines = ["\ufeffCache-GiB = 1", "downloads = 1", "key_quota = 1", "bases = {a = 'file'}"]
    settings_path.write_text("\n".join([*lines, "vault_key = 'vault'"]))
    monkeypatch.setenv("LORAGUARD_CACHE_GIB", "")
    monkeypatch.setenv("loraguard_downloads", "2")
    monkeypatch.setenv("LORAGUARD_KEY_QUOTA", "2")
    monkeypatch.setenv("LORAGUARD_BASES", '{"b": "variable"}')
    settings = load_settings(key_quota=3, downloads=None)
    assert (settings.cache_gib, settings.downloads, settings.key_quota) == (1, 2, 3)
    assert settings.bases == {"b": "variable"}
    assert settings.vault_path == settings_path.with_name("vault")


def test_constructor_ignores_environment(monkeypatch):
    monkeypatch.setenv("LORAGUARD_DOWNLOADS", "2")
    assert Settings().downloads == 4


@pytest.mark.parametrize(
    ("variable", "value", "expected_message"),
    [
        ("LORAGUARD_ALLOWED_BASES", "a/*", "LORAGUARD_ALLOWED_BASES must be JSON"),
        ("LORAGUARD_DOWNLOADS", "0", "bad setting: downloads"),
    ],
)
def test_invalid_variable_is_named(monkeypatch, variable, value, expected_message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=expected_message):
        load_settings()
