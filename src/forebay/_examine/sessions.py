"""The clients of any kind of server: who they are, and which of them hold up the rest."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forebay._examine.report import Advice, Cell, Examination, Table
from forebay._observe.evidence import counted
from forebay._observe.finding import Finding
from forebay._settings import resolve

ACTIVE, IDLE, IDLE_IN_TRANSACTION, HIDDEN = "active", "idle", "idle in transaction", "hidden"
_STATES = (ACTIVE, IDLE, IDLE_IN_TRANSACTION, HIDDEN)

LONG_IDLE = 10.0
LONG_STATEMENT = 5.0
LONG_BLOCK = 1.0
MANY_SLOW = 3  # fewer may be a report or a backup

# The pool's own defaults, for a server or a role that has none.
ADVISED_TIMEOUTS = resolve({}, {}, tenants=False, central=False).timeouts(background=False)


@dataclass(frozen=True, slots=True)
class Session:
    id: int | str
    state: str
    user: str = ""
    database: str = ""
    application: str = ""
    client: str = ""
    seconds: float = 0.0  # in this state
    statement: str = ""  # the current or last one, without its values
    blocked_by: tuple[int | str, ...] = ()

    @property
    def age(self) -> float | None:
        return None if self.state == HIDDEN else round(self.seconds, 1)

    def __str__(self) -> str:
        facts = [self.user, self.application, self.client and f"from {self.client}"]
        return f"session {self.id} ({', '.join(filter(None, facts))})".removesuffix(" ()")


def add_census(found: Examination, sessions: Sequence[Session], *fields: str) -> None:
    """A table by state, and one for each of the sessions' `fields`."""
    if not sessions:
        return
    states = Counter(session.state for session in sessions)
    found.tables.append(Table("Connections by state", ("state", "connections"), [*states.most_common()]))
    shown = [state for state in _STATES if state in states]
    for field in fields:
        groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for session in sessions:
            groups[getattr(session, field) or "(none)"][session.state] += 1
        rows: list[tuple[Cell, ...]] = [
            (name, counts.total(), *(counts[state] for state in shown))
            for name, counts in sorted(groups.items(), key=lambda item: (-item[1].total(), item[0]))
        ]
        found.tables.append(Table.top(f"Connections by {field}", (field, "connections", *shown), rows))


def add_stalls(
    found: Examination, sessions: Sequence[Session], ending: Callable[[Session], str], timeout: str
) -> None:
    """`ending` gives the command that ends a session, and `timeout` the setting against idle ones."""
    victims = _victims(sessions)

    def worst_first(state: str, least: float) -> list[Session]:
        chosen = [s for s in sessions if s.state == state and (s.seconds >= least or is_blocking(s))]
        return sorted(chosen, key=lambda s: (-len(victims[s.id]), -s.seconds))

    def is_blocking(session: Session) -> bool:
        return session.seconds >= LONG_BLOCK and bool(victims[session.id])

    def table(title: str, chosen: list[Session]) -> Table:
        columns = ("session", "user", "application", "client", "seconds", "blocks", "statement")
        rows: list[tuple[Cell, ...]] = [
            (s.id, s.user, s.application, s.client, s.age, len(victims[s.id]), s.statement) for s in chosen
        ]
        return Table.top(title, columns, rows)

    def evidence(chosen: list[Session], doing: str) -> tuple[str, dict[str, float]]:
        worst = chosen[0]
        text = f"The worst is {worst}, {doing} for {worst.seconds:.1f} s"
        if blocked := victims[worst.id]:
            text += f", which blocks {counted(len(blocked), 'session')}"
        text += f": {worst.statement}" if worst.statement else "."
        all_blocked = set().union(*(victims[s.id] for s in chosen))
        longest = max(s.seconds for s in chosen)
        return text, {"sessions": len(chosen), "blocked": len(all_blocked), "longest": longest}

    if idle := worst_first(IDLE_IN_TRANSACTION, LONG_BLOCK):
        found.tables.append(table("Idle transactions", idle))
    if idle := worst_first(IDLE_IN_TRANSACTION, LONG_IDLE):
        text, figures = evidence(idle, "idle")
        found.findings.append(
            Finding(
                "idle-in-transaction",
                f"{counted(len(idle), 'transaction')} left open with nothing to do. {text}",
                f"Commit before the application does other work, and set {timeout}. To end the worst now:"
                f" {ending(idle[0])}",
                "A transaction that is ended loses its uncommitted work.",
                figures,
            )
        )
    if waiting := sorted((s for s in sessions if s.blocked_by), key=lambda s: -s.seconds):
        rows: list[tuple[Cell, ...]] = [
            (s.id, s.user, s.application, s.age, " ".join(map(str, s.blocked_by)), s.statement)
            for s in waiting
        ]
        columns = ("session", "user", "application", "seconds", "blocked by", "statement")
        found.tables.append(Table.top("Blocked sessions", columns, rows))
    # One that waits for a session with a finding of its own is an effect, and not a cause.
    explained = set().union(*(victims[s.id] for s in idle))
    slow = [s for s in worst_first(ACTIVE, LONG_STATEMENT) if s.id not in explained]
    if not slow:
        return
    found.tables.append(table("Long statements", slow))
    text, figures = evidence(slow, "running")
    summary = f"{counted(len(slow), 'statement')} running long. {text}"
    if len(slow) >= MANY_SLOW or figures["blocked"]:
        remedy = "Mend the statements or their indexes. A larger pool would only run more of them at once."
        price = "An index slows writes and takes space."
        found.findings.append(Finding("slow-queries", summary, remedy, price, figures))
    else:
        found.advice.append(Advice(summary))


def _victims(sessions: Sequence[Session]) -> defaultdict[int | str, set[int | str]]:
    """For each session at the head of a chain, all that wait for it, directly or not."""
    waiters = defaultdict(list)
    for session in sessions:
        for blocker in session.blocked_by:
            waiters[blocker].append(session.id)
    victims = defaultdict[int | str, set[int | str]](set)
    for head in (s.id for s in sessions if s.id in waiters and not s.blocked_by):
        pending = [head]
        while pending:
            fresh = set(waiters.get(pending.pop(), ())) - victims[head]
            victims[head] |= fresh
            pending += fresh
    return victims
