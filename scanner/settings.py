"""The settings. An option overrides an environment variable, which overrides the settings file."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import platformdirs
from pydantic import AfterValidator, Field, IPvAnyNetwork, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from registry.registry import Registry
from watermarking.errors import LoraGuardError, format_error
from watermarking.models.runtime import BasePolicy, Precision, Runtime

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
PUBLIC_HUB = "https://huggingface.co"
SETTINGS_FILE = "loraguard.toml"


class SettingsError(LoraGuardError):
    """A setting is invalid, or the settings file cannot be read."""


def parse_portal_origin(url: str) -> str:
    """Return the origin of `url`. Raise ValueError unless it is safe for keys and tokens."""
    parts = urlsplit(url)
    is_loopback_http = parts.scheme == "http" and parts.hostname in LOOPBACK_HOSTS
    if parts.scheme != "https" and not is_loopback_http:
        raise ValueError("a portal is sent keys, so its address needs https:// unless on loopback")
    if not parts.hostname or parts.port == 0 or parts.username or parts.path.strip("/"):
        raise ValueError("a portal's address names a host, with no login or path")
    return f"{parts.scheme}://{parts.netloc.lower()}"


def _normalize_hub_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a Hub's address starts with http:// or https:// and names a host")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("a Hub's address appears in evidence, so it takes no login or query")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


_AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
_HubUrl = Annotated[str, AfterValidator(_normalize_hub_url)]
_PortalUrl = Annotated[str, AfterValidator(lambda url: url and parse_portal_origin(url))]


class Settings(BaseSettings):
    """All settings, whose field docstrings are their descriptions. See `load_settings`."""

    model_config = SettingsConfigDict(
        env_prefix="LORAGUARD_",
        env_ignore_empty=True,
        frozen=True,
        validate_default=False,
        defer_build=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    home: _AbsolutePath = Path(platformdirs.user_data_dir("loraguard"))
    """The directory of the registry and of stored files. Default: the user's data directory."""
    vault_key: _AbsolutePath | None = None
    """The file whose secret encrypts registered keys. Default: `vault.key` in `home`."""
    hub: _HubUrl = PUBLIC_HUB
    """The Hub to crawl, and on which Hub ids of suspects and shadow adapters are resolved."""
    hub_token: SecretStr | None = None
    """The token for `hub`, sent nowhere else. A saved login is sent only to `HF_ENDPOINT`."""
    endpoint_key: SecretStr | None = None
    """The API key for `verify --endpoint`, sent only to that server."""
    base_hub: _HubUrl | None = None
    """The Hub from which base models are downloaded. Default: `HF_ENDPOINT`, or the public Hub."""
    bases: dict[str, str] = {}
    """Maps a base model's name in a key to another directory or Hub id."""
    allowed_bases: tuple[str, ...] = ("*",)
    """Patterns of the base models that may be loaded. Restrict them if others register keys."""
    base_memory_gib: float | None = Field(default=None, gt=0, le=2**20)
    """The memory limit for all loaded base models. Default: 70% of the device's memory."""
    cache_gib: float = Field(default=20, ge=0, le=2**20)
    """The disk limit for files with pending tests. Matches, leads and downloads are extra."""
    downloads: int = Field(default=4, ge=1, le=64)
    """The number of concurrent requests to the Hub."""
    timeout_seconds: float = Field(default=60, gt=0, le=3600)
    """The deadline of a request. A download gets one more second per 64 KiB received."""
    retry_seconds: float = Field(default=600, ge=0, le=86400)
    """The first retry delay, after a file has failed twice."""
    sweep_days: float = Field(default=7, ge=0, le=3660)
    """The interval between full recrawls."""
    monitor_host: str = "127.0.0.1"
    """The address on which the daemon serves `/healthz` and `/metrics`."""
    monitor_port: int | None = Field(default=None, ge=0, le=65535)
    """The port of `/healthz` and `/metrics`, which are served only if it is set."""
    ray_address: str | None = None
    """The Ray cluster that runs trigger tests. Default: they run in the scanner's process."""
    worker_cpus: float = Field(default=1, gt=0)
    """The CPUs that one Ray worker reserves."""
    worker_gpus: float | None = Field(default=None, ge=0)
    """The GPUs that one Ray worker reserves. Default: 1 if the cluster has any."""
    interval_seconds: float = Field(default=900, ge=1, le=366 * 86400)
    """The interval between the daemon's scans."""
    thorough: bool = False
    """Run every test in full, with no sampling or screening."""
    device: str = "auto"
    """The torch device on which base models run."""
    precision: Precision = "auto"
    """The numeric precision in which base models run."""
    portal_url: _PortalUrl | None = None
    """The URL at which owners reach the portal. Notifications link to it."""
    token: SecretStr | None = None
    """An owner's portal token, for `register --server`."""
    key_quota: int = Field(default=20, ge=1)
    """The maximum number of keys per owner in the portal."""
    upload_mib: int = Field(default=64, ge=1, le=512)
    """The maximum size of an uploaded key."""
    export_seconds: float = Field(default=3600, gt=0)
    """The timeout of an evidence export in the portal."""
    webhook_networks: tuple[IPvAnyNetwork, ...] = ()
    """The private networks that webhooks may reach, such as `["10.0.5.0/24"]`."""
    smtp_host: str | None = None
    """The mail server. TLS is required unless it is on loopback."""
    smtp_port: int = Field(default=587, ge=1, le=65535)
    """The mail server's port. Port 465 uses implicit TLS, and any other uses STARTTLS."""
    smtp_user: str | None = None
    """The user name for the mail server."""
    smtp_password: SecretStr | None = None
    """The password for the mail server."""
    mail_from: str = "loraguard@localhost"
    """The sender address of notifications."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        """Use only the constructor's arguments. By default, `bases` would merge across sources."""
        return (sources["init_settings"],)

    @property
    def database_path(self) -> Path:
        return self.home / "registry.sqlite"

    @property
    def files_directory(self) -> Path:
        return self.home / "files"

    @property
    def runtime(self) -> Runtime:
        return Runtime(device=self.device, precision=self.precision)

    @property
    def base_policy(self) -> BasePolicy:
        return BasePolicy(
            allowed=self.allowed_bases, locations=self.bases, memory_gib=self.base_memory_gib
        )

    @property
    def vault_path(self) -> Path:
        return self.vault_key or self.home / "vault.key"

    def open_registry(self) -> Registry:
        return Registry(self.database_path, self.vault_path)


class _EnvironmentSource(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        try:
            return super().decode_complex_value(field_name, field, value)
        except ValueError as error:
            variable = f"{self.env_prefix}{field_name}".upper()
            raise SettingsError(f"bad setting: {variable} must be JSON") from error


def load_settings(**options: Any) -> Settings:
    """Combine `options`, the environment and the settings file. An option of None is ignored."""
    overrides = _EnvironmentSource(Settings)()
    overrides |= {name: value for name, value in options.items() if value is not None}
    # No cause is chained below, since it can hold a token.
    try:
        settings = Settings(**overrides)
    except ValidationError as error:
        raise SettingsError(f"bad setting: {format_error(error)}") from None
    explicit_path = os.environ.get("LORAGUARD_SETTINGS")
    path = Path(explicit_path).expanduser() if explicit_path else settings.home / SETTINGS_FILE
    if not (explicit_path or path.exists()):
        return settings
    try:
        return Settings(**read_settings(path) | overrides)
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot use the settings in {path}: {format_error(error)}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Read a TOML file. Names may have any case and hyphens, and paths are relative to it."""
    table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    values = {name.lower().replace("-", "_"): value for name, value in table.items()}
    if len(values) < len(table):
        raise SettingsError(f"{path} gives one setting twice, in two spellings")
    if unknown_names := values.keys() - Settings.model_fields.keys():
        raise SettingsError(f"{path} gives {min(unknown_names)}, which is no setting")
    for name in ("home", "vault_key"):
        if isinstance(values.get(name), str):
            values[name] = path.parent / Path(values[name]).expanduser()
    return values
