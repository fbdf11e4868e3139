"""The parameters of a MySQL URL. Neither driver reads URLs, so these are the pool's own."""

from forebay._errors import ConfigError
from forebay._settings import refuse_unknown

_NAMES = ("ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "unix-socket", "charset", "pipeline")
_CHOICES = {
    "ssl-mode": ("disabled", "preferred", "required", "verify_ca", "verify_identity"),
    "pipeline": ("on", "off"),
}


def mysql_parameters(query: dict[str, str], hosts: int) -> dict[str, str]:
    """Checked, and spelt one way."""
    if hosts > 1:
        raise ConfigError("a MySQL URL names one host")
    parameters = {name.lower().replace("_", "-"): value for name, value in query.items()}
    refuse_unknown(parameters, _NAMES, "MySQL URL parameter")
    for name, value in parameters.items():
        if not value:
            raise ConfigError(f"the URL's {name} needs a value")
        if name in _CHOICES:
            parameters[name] = value.lower().replace("-", "_")
            if parameters[name] not in _CHOICES[name]:
                raise ConfigError(f"set the URL's {name} to one of {', '.join(_CHOICES[name])}")
    mode = parameters.get("ssl-mode")
    if mode == "verify_ca" and "ssl-ca" not in parameters:
        raise ConfigError("ssl-mode=verify_ca needs ssl-ca; for a public authority use verify_identity")
    if mode in ("disabled", "preferred") and parameters.keys() & {"ssl-ca", "ssl-cert"}:
        raise ConfigError(f"ssl-mode={mode} could ignore the URL's certificates; remove one or the other")
    if "ssl-key" in parameters and "ssl-cert" not in parameters:
        raise ConfigError("ssl-key needs ssl-cert")
    return parameters
