"""The URL given to `forebay demo --url`. No message from here repeats any part of it."""

from urllib.parse import unquote, unquote_plus, urlsplit

import click

_DRIVERS = {
    "postgres": "psycopg",
    "postgresql": "psycopg",
    "postgresql+psycopg": "psycopg",
    "postgresql+asyncpg": "asyncpg",
}


class ServerUrl:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        if scheme not in _DRIVERS:
            raise click.BadParameter(
                "must start with postgresql:// or postgresql+asyncpg://", param_hint="--url"
            )
        self.driver = _DRIVERS[scheme]
        malformed = click.BadParameter(
            "is not a valid URL. Percent-encode any of @ / ? # [ ] in the user or password.",
            param_hint="--url",
        )
        try:
            # forebay would read braces as a template.
            parts = urlsplit("//" + rest.replace("{", "%7B").replace("}", "%7D"))
        except ValueError:
            raise malformed from None
        # A driver would take a piece of such a password for the host, and print it.
        if "#" in rest or rest.count("@") > min(1, parts.netloc.count("@")):
            raise malformed

        options = [option.partition("=") for option in parts.query.split("&") if option]
        self._server = f"postgresql://{parts.netloc}"
        self.given = f"{self._server}{parts.path}?{parts.query}".removesuffix("?")
        # These options would override the path and send the demo's tables to the user's database.
        self._options = "&".join(
            "".join(option) for option in options if unquote(option[0]) not in ("dbname", "database")
        )
        written = [parts.password, *(value for key, _, value in options if "password" in key)]
        self._secrets = {
            form for text in written if text for form in (text, unquote(text), unquote_plus(text))
        }

    def of(self, database: str) -> str:
        return f"{self._server}/{database}?{self._options}".removesuffix("?")

    def redact(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text
