"""Settings: from arguments, else the environment, else the profile, else the defaults."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypedDict

from forebay._core import BACKGROUND
from forebay._errors import ConfigError

_PREFIX = "FOREBAY_"
# Kubernetes sets these in every pod of a namespace that has a service whose name starts with "forebay".
_SERVICE_LINK = re.compile(r"FOREBAY_(\w+_)?(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_\w+)")
FLEET_ARGUMENTS = ("url", "max_connections", "name", "weight", "lease")
# These are not settings of one pool, and are read where they apply.
OTHER_VARIABLES = (
    "FOREBAY_CHANNEL",
    "FOREBAY_SERVICE",
    *(f"FOREBAY_FLEET_{name.upper()}" for name in FLEET_ARGUMENTS),
)
_BACKGROUND_FACTOR = 10
LONGEST_SECONDS = 2_000_000  # servers keep timeouts as 32-bit milliseconds
_LARGEST = 1_000_000
_NUMBER = int | float
_LIVE_TENANTS_TABULATED = 1024  # tenants that wait are live too, so there can be more than the budget

_PROFILES: dict[str, dict[str, float]] = {
    "api": {},
    "worker": {
        "max_connections": 4,
        "acquire_timeout": 30,
        "statement_timeout": 300,
        "idle_in_transaction_timeout": 300,
        "lock_timeout": 30,
        "hold_warning": 120,
    },
}


class SizeArguments(TypedDict, total=False):
    max_connections: int
    max_per_tenant: int | Callable[[int], int] | None
    max_per_server: int | None
    central_connections: int
    min_idle: int
    lanes: Mapping[str, int]
    max_waiting: int


class SettingArguments(SizeArguments, total=False):
    profile: Literal["api", "worker"]
    acquire_timeout: float
    idle_timeout: float | None
    max_lifetime: float | None
    statement_timeout: float | None
    background_statement_timeout: float | None
    idle_in_transaction_timeout: float | None
    lock_timeout: float | None
    hold_warning: float | None
    lookup_ttl: float
    lookup_miss_ttl: float
    max_cached_tenants: int


class Timeouts(NamedTuple):
    """The server-side limits of one lane, in seconds; 0 is none."""

    statement: float
    idle_in_transaction: float
    lock: float
    chosen: frozenset[str]  # the fields that the user set, which override the role's and the database's


@dataclass(frozen=True)
class _Logarithmic:
    base: int
    floor: int

    def __call__(self, live: int) -> int:
        return max(self.floor, int(self.base / math.log2(max(2, live))))

    def __repr__(self) -> str:
        return f"logarithmic({self.base}, floor={self.floor})"


def logarithmic(base: int, floor: int = 1) -> Callable[[int], int]:
    """A `max_per_tenant` of `base` while at most two tenants are live, then `base / log2(live)`."""
    if not (type(base) is type(floor) is int and 1 <= floor <= base):
        raise ConfigError(
            f"logarithmic() needs whole numbers with 1 <= floor <= base, not {base!r}, {floor!r}"
        )
    return _Logarithmic(base, floor)


def check_timeout(timeout: float, name: str = "timeout") -> float:
    """For an argument that says how long to wait, where 0 is not at all."""
    if isinstance(timeout, bool) or not isinstance(timeout, _NUMBER) or not 0 <= timeout <= LONGEST_SECONDS:
        raise ConfigError(
            f"{name} is {timeout!r}; set it to a number of seconds from 0 to {LONGEST_SECONDS:,}"
        )
    return timeout


def check_seconds(value: float, name: str, *, most: float = LONGEST_SECONDS) -> None:
    """For an argument that is a length of time, and cannot be 0."""
    if isinstance(value, bool) or not isinstance(value, _NUMBER) or not 0 < value <= most:
        raise ConfigError(f"{name} is {value!r}; set it to a number of seconds above 0 and up to {most:,.0f}")


def _count(least: int, *, optional: bool = False) -> Callable[[object], int | None]:
    def check(value: object) -> int | None:
        if (value is None and optional) or (type(value) is int and least <= value <= _LARGEST):
            return value
        raise ValueError(f"a whole number from {least} to {_LARGEST:,}" + ", or None" * optional)

    return check


def _seconds(*, zero: bool = False, optional: bool = False) -> Callable[[object], object]:
    def check(value: Any) -> object:
        if value is None and optional:
            return None
        is_number = isinstance(value, _NUMBER) and not isinstance(value, bool)
        if is_number and (0 < value <= LONGEST_SECONDS or (zero and value == 0)):
            return value
        least = "from 0" if zero else "above 0 and"
        raise ValueError(
            f"a number of seconds {least} up to {LONGEST_SECONDS:,}" + ", or None for no limit" * optional
        )

    return check


def _cap(value: object) -> object:
    return value if callable(value) else _count(1, optional=True)(value)


def _lanes(value: object) -> dict[str, int]:
    if isinstance(value, Mapping) and all(
        isinstance(name, str) and name and type(cap) is int and cap >= 1 for name, cap in value.items()
    ):
        return dict(value)
    raise ValueError(
        'lane names with caps of at least 1, as in {"reports": 2} (in a variable: reports=2,mail=1)'
    )


def _profile(value: object) -> object:
    if isinstance(value, str) and value in _PROFILES:
        return value
    raise ValueError(" or ".join(map(repr, _PROFILES)))


def _setting(default: object, check: Callable[[object], object]) -> Any:
    return field(metadata={"default": default, "check": check})


@dataclass(frozen=True)
class Settings:
    """The values in force. A default that is a function is derived from the settings above it."""

    profile: str = _setting("api", _profile)
    max_connections: int = _setting(10, _count(1))
    central_connections: int = _setting(lambda s: min(5, max(1, s["max_connections"] // 5)), _count(1))
    max_per_tenant: int | Callable[[int], int] | None = _setting(  # noqa: RUF009
        lambda s: math.ceil((s["max_connections"] - s["central_connections"]) * 4 / 5), _cap
    )
    max_per_server: int | None = _setting(None, _count(1, optional=True))
    min_idle: int = _setting(0, _count(0))
    lanes: Mapping[str, int] = _setting(lambda _: {}, _lanes)
    max_waiting: int = _setting(10_000, _count(0))
    acquire_timeout: float = _setting(5, _seconds())
    idle_timeout: float | None = _setting(300, _seconds(optional=True))
    max_lifetime: float | None = _setting(1800, _seconds(optional=True))
    statement_timeout: float | None = _setting(15, _seconds(zero=True, optional=True))
    background_statement_timeout: float | None = _setting(
        lambda s: _longer(s["statement_timeout"]), _seconds(zero=True, optional=True)
    )
    idle_in_transaction_timeout: float | None = _setting(30, _seconds(zero=True, optional=True))
    lock_timeout: float | None = _setting(3, _seconds(zero=True, optional=True))
    hold_warning: float | None = _setting(10, _seconds(optional=True))
    lookup_ttl: float = _setting(300, _seconds())
    lookup_miss_ttl: float = _setting(2, _seconds(zero=True))
    max_cached_tenants: int = _setting(10_000, _count(1))
    sources: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r} ({source})" for name, source in self.sources.items()
        )

    def timeouts(self, *, background: bool) -> Timeouts:
        names = ("statement", "idle_in_transaction", "lock")
        values = [getattr(self, f"{name}_timeout") or 0 for name in names]
        chosen = {name for name in names if self._was_given(f"{name}_timeout")}
        if background:
            values = [self.background_statement_timeout or 0, *map(_longer, values[1:])]
            if self._was_given("background_statement_timeout"):
                chosen.add("statement")
        return Timeouts(values[0], values[1], values[2], frozenset(chosen))

    def hold_warning_in(self, lane: str | None) -> float:
        return (_longer(self.hold_warning) if lane == BACKGROUND else self.hold_warning) or math.inf

    def tenant_caps(self) -> tuple[float, ...]:
        """The cap at each count of live tenants. Tabulated, so that the scheduler calls no user code."""
        rule = self.max_per_tenant
        if not callable(rule):
            return (rule or math.inf,)
        caps = []
        for live in range(1, max(self.max_connections, _LIVE_TENANTS_TABULATED) + 1):
            try:
                caps.append(max(1, int(rule(live))))
            except Exception as error:
                raise ConfigError(f"max_per_tenant({live}) must return a number: {error!r}") from error
        return tuple(caps)

    def _was_given(self, name: str) -> bool:
        return self.sources[name] == "argument" or self.sources[name].startswith(_PREFIX)


_FIELDS = {setting.name: setting.metadata for setting in fields(Settings) if setting.metadata}


def resolve(
    arguments: Mapping[str, object],
    environment: Mapping[str, str],
    *,
    tenants: bool,
    central: bool,
    fleet_budget: int | None = None,
) -> Settings:
    refuse_unknown(arguments, _FIELDS, "setting")
    variables = {_PREFIX + name.upper(): name for name in _FIELDS}
    ours = [name for name in environment if name.startswith(_PREFIX) and not _SERVICE_LINK.fullmatch(name)]
    refuse_unknown(ours, [*variables, *OTHER_VARIABLES], "environment variable")

    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for variable, name in variables.items():
        default, check = _FIELDS[name]["default"], _FIELDS[name]["check"]
        profile = _PROFILES[values.get("profile", "api")]
        if name in arguments:
            value, source, label = arguments[name], "argument", name
        elif text := environment.get(variable, "").strip():
            value, source, label = _from_text(text), variable, variable
        elif name in profile:
            value, source, label = profile[name], f"{values['profile']} profile", name
        elif name == "max_connections" and fleet_budget is not None:
            value, source, label = fleet_budget, "fleet", name
        else:
            value, source, label = default(values) if callable(default) else default, "default", name
        try:
            values[name], sources[name] = value if source == "default" else check(value), source
        except ValueError as expected:
            raise ConfigError(f"{label} is {value!r}; set it to {expected}") from None
        if name == "central_connections" and not central:
            values[name], sources[name] = 0, "no central database"

    if not tenants:
        values["max_per_tenant"], sources["max_per_tenant"] = None, "no tenants"
    values["lanes"] = {BACKGROUND: max(1, values["max_connections"] // 4), **values["lanes"]}
    settings = Settings(**values, sources=sources)
    _check_together(settings)
    return settings


def given_lanes(arguments: Mapping[str, object], environment: Mapping[str, str]) -> dict[str, int]:
    """The lanes that the user named, without the default one, whose cap follows the budget."""
    text = environment.get(f"{_PREFIX}LANES", "").strip()
    return _lanes(arguments.get("lanes", _from_text(text) if text else {}))


_IN_OTHER_POOLS = {
    "acquire_timeout": ("timeout", "pool_timeout"),
    "max_connections": ("max_size", "pool_size", "maxPoolSize"),
    "min_idle": ("min_size", "minPoolSize"),
    "idle_timeout": ("max_idle", "max_inactive_connection_lifetime"),
    "max_lifetime": ("pool_recycle",),
    "options": ("kwargs", "connect_args"),
    "on_connect": ("configure", "init"),
}


def refuse_unknown(given: Iterable[str], known: Iterable[str], kind: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = [ours for ours, theirs in _IN_OTHER_POOLS.items() if name in theirs and kind == "setting"]
            close += difflib.get_close_matches(str(name), known, n=1, cutoff=0.7)
            mend = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(known)}"
            raise ConfigError(f"unknown {kind} {name!r}; {mend}")


def _check_together(settings: Settings) -> None:
    budget, central = settings.max_connections, settings.central_connections
    if central >= budget:
        raise ConfigError(
            f"central= keeps {central} of max_connections={budget}, which leaves none for tenants; "
            "raise max_connections or lower central_connections"
        )
    if settings.min_idle > budget - central:
        raise ConfigError(
            f"min_idle={settings.min_idle} is above the budget of {budget - central}; "
            "lower it or raise max_connections"
        )


def _longer(seconds: float | None) -> float | None:
    return seconds and min(LONGEST_SECONDS, seconds * _BACKGROUND_FACTOR)


def _from_text(text: str) -> object:
    if "=" in text:
        pairs = (item.partition("=") for item in text.split(",") if item.strip())
        return {name.strip(): _from_text(value.strip().replace("=", "")) for name, _, value in pairs}
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            pass
    return None if text.lower() in ("none", "off") else text.lower()
