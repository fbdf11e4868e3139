"""A configuration as text, without its passwords."""

from collections.abc import Iterator

from forebay._proxy import settings
from forebay._proxy.config import ProxyConfig
from forebay._proxy.passwords import Password

DEFAULTS = ProxyConfig()
_ALWAYS_SHOWN = ("max_connections", "auth_type", "pool_mode")
_SECRET = ("password", "fleet_url")


def shown(config: ProxyConfig, name: str) -> str:
    """The value of a setting of [pgbouncer], as SHOW CONFIG spells it."""
    side, is_tls, part = name.partition("_tls_")
    return _spelled(name, getattr(getattr(config, f"{side}_tls"), part) if is_tls else getattr(config, name))


def summary(config: ProxyConfig) -> Iterator[str]:
    for name, database in config.databases.items():
        pairs = [(key, getattr(database, key)) for key in settings.DATABASE] + list(database.parameters)
        yield f"database {name}: {_joined(pairs)}"
    for name in dict.fromkeys([*config.passwords, *config.users]):
        limits = [(key, getattr(config.users.get(name), key, None)) for key in settings.USER]
        yield f"user {name}: {_kind(config.passwords.get(name))} {_joined(limits)}".rstrip()
    for name in sorted(settings.GENERAL):
        if shown(config, name) != shown(DEFAULTS, name) or name in _ALWAYS_SHOWN:
            yield f"{name} = {shown(config, name)}"


def _kind(stored: str | None) -> str:
    if not stored:
        return "no password"
    password = Password(stored)
    return "SCRAM verifier" if password.verifier else "MD5 hash" if password.is_md5 else "password"


def _joined(pairs: list[tuple[str, object]]) -> str:
    return " ".join(f"{key}={_spelled(key, value)}" for key, value in pairs if value not in (None, ""))


def _spelled(name: str, value: object) -> str:
    if name in _SECRET:
        return "***" if value else ""
    if isinstance(value, tuple):
        return ",".join(value)
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value)
