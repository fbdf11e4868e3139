"""From settings to a configuration, whether they come from a file, a URL or the command line."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forebay._errors import ConfigError
from forebay._proxy import settings
from forebay._proxy.config import ProxyConfig, Tls
from forebay._proxy.files import Line


def check_login(config: ProxyConfig, line: Line | None) -> None:
    error = line.error if line else ConfigError
    if config.auth_type == "hba" and not config.auth_hba_file:
        raise error("auth_type = hba needs auth_hba_file; add it")
    by_certificate = config.auth_type == "cert" or any(rule.method == "cert" for rule in config.hba)
    if by_certificate and not config.client_tls.sslmode.startswith("verify"):
        raise error("login by cert needs client_tls_sslmode = verify-full; set it")


def read_overrides(given: Mapping[str, str]) -> dict[str, Any]:
    """Settings from the command line."""
    values = {}
    for name, text in given.items():
        if name not in settings.GENERAL:
            raise ConfigError(
                f"the proxy has no setting {name!r}; {settings.suggestion(name, settings.GENERAL)}"
            )
        try:
            values[name] = settings.GENERAL[name](text)
        except ValueError as expected:
            raise ConfigError(bad_value(name, text, expected)) from None
    return values


def assemble(values: Mapping[str, Any], **parts: Any) -> ProxyConfig:
    """A configuration from settings by their names in [pgbouncer]."""
    plain = {name: value for name, value in values.items() if "_tls_" not in name}
    for side in ("client_tls", "server_tls"):
        given = {name.removeprefix(f"{side}_"): values[name] for name in values if name.startswith(side)}
        default: Tls = getattr(ProxyConfig, side)
        plain[side] = replace(default, **given)
    return ProxyConfig(**plain, **parts)


def bad_value(name: str, text: str, expected: ValueError) -> str:
    if name == "auth_type" and text.lower() in ("pam", "ldap"):
        return f"auth_type = {text} is not supported, and to ignore it would weaken security; use {expected}"
    shown = repr(text) if re.fullmatch(r"[\w .,-]{0,40}", text) else "not valid"
    return f"{name} is {shown}; set it to {expected}"
