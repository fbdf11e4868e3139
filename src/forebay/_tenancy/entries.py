"""A lookup's answer as the directory stores it: without its password.

An entry names its password by a random label. A process that has not met the label asks the lookup
function once, and from then on completes every entry that has that label and that login.
"""

import json
import re
import threading
from collections import OrderedDict
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote
from uuid import uuid4

from forebay._errors import ConfigError
from forebay._tenancy.targets import Target, Template
from forebay._tenancy.urls import PLACEHOLDER, PasswordProvider

K = TypeVar("K")
V = TypeVar("V")

FORMAT = 1
_LOGINS_KEPT = 10_000
_URL = re.compile(
    r"(?P<scheme>.*?://)(?:(?P<user>[^:/?]*)(?P<password>:[^/?]*)?@)?(?P<place>[^?]*)\??(?P<query>.*)"
)
_SECRET = re.compile(
    r"pass|pwd|secret|token|credential|api_?key|crypt|authMechanismProperties", re.IGNORECASE
)


class _Passwords(NamedTuple):
    """Each as it was given, so that the same one takes precedence."""

    in_url: str
    in_query: tuple[str, ...]
    in_target: str | PasswordProvider | None


_NONE = _Passwords("", (), None)


def dump(kind: str, **fields: object) -> bytes:
    """No two are equal, so that a writer that read one entry cannot mistake a later one for it."""
    return json.dumps({"format": FORMAT, "kind": kind, "id": uuid4().hex, **fields}).encode()


def load(value: bytes | None) -> dict[str, Any]:
    """Empty if the value cannot be read."""
    try:
        entry = json.loads(value or b"{}")
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) and entry.get("format") == FORMAT else {}


class Keyring:
    """One process's passwords, by label and login."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passwords: OrderedDict[object, _Passwords] = OrderedDict()
        # Only labels made here are written. One that was learnt may mean an older password to its maker.
        self._labels: OrderedDict[object, str] = OrderedDict()

    def entry_for(self, tenant: str, answer: object, earlier: dict[str, Any]) -> bytes | None:
        """None if the answer cannot be shared, or if `earlier` already says the same."""
        if (parts := _split(answer)) is None:
            return None
        public, passwords = parts
        login = _login(tenant, public)
        if passwords == _NONE:
            return dump("target", target=public, label=None)
        with self._lock:
            if earlier.get("target") == public and isinstance(label := earlier.get("label"), str):
                _keep(self._passwords, (label, login), passwords)
                return None
            label = self._labels.get((login, passwords)) or uuid4().hex
            _keep(self._labels, (login, passwords), label)
            _keep(self._passwords, (label, login), passwords)
        return dump("target", target=public, label=label)

    def target_of(self, tenant: str, entry: dict[str, Any]) -> Target | None:
        """None if this process lacks the entry's password, or the entry is not a target."""
        try:
            public, label = entry["target"], entry["label"]
            passwords = _NONE if label is None else self._passwords[label, _login(tenant, public)]
            user = f"{public['user']}{passwords.in_url}@" if public["user"] or passwords.in_url else ""
            query = "&".join([*public["query"], *passwords.in_query])
            return Target(
                f"{public['scheme']}{user}{public['place']}{'?' * bool(query)}{query}",
                schema=public["schema"],
                role=public["role"],
                settings=public["settings"],
                password=passwords.in_target,
            )
        except (KeyError, TypeError, AttributeError):
            return None


def _split(answer: object) -> tuple[dict[str, Any], _Passwords] | None:
    """None for a target that holds any other secret, or is so malformed that one might hide in it."""
    target = answer if isinstance(answer, Target) else Target(answer)  # type: ignore[arg-type]
    try:
        Template(target)
        hash(target.password)
    except (ConfigError, TypeError):
        return None
    if (url := _URL.fullmatch(target.url.strip())) is None:
        return None
    pairs = [pair for pair in url["query"].split("&") if pair]
    hidden = tuple(pair for pair in pairs if unquote(pair).startswith("password="))
    query = [pair for pair in pairs if pair not in hidden]
    settings = {name: str(value) for name, value in (target.settings or {}).items()}
    if _SECRET.search(" ".join([*map(unquote, query), *settings])):
        return None
    public = {
        "scheme": url["scheme"],
        "user": url["user"] or "",
        "place": url["place"],
        "query": query,
        "schema": list(target.schema) if isinstance(target.schema, tuple) else target.schema,
        "role": target.role,
        "settings": settings,
    }
    return public, _Passwords(url["password"] or "", hidden, target.password)


def _login(tenant: str, public: dict[str, Any]) -> str:
    parts = [public["scheme"], public["user"], public["place"].partition("/")[0], *public["query"]]
    return json.dumps([unquote(part).replace(PLACEHOLDER, tenant) for part in parts])


def _keep(cache: OrderedDict[K, V], key: K, value: V) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _LOGINS_KEPT:
        cache.popitem(last=False)
