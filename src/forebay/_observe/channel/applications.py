"""What other processes have said, checked and put together by application."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_type_hints

from forebay._observe.channel import FORMAT
from forebay._observe.channel.processes import Identity
from forebay._observe.channel.totals import Counts
from forebay._observe.diagnosis import diagnose
from forebay._observe.finding import Finding
from forebay._observe.report import Report, merge

_IDENTITY = get_type_hints(Identity)


@dataclass(frozen=True, slots=True)
class Process:
    identity: Identity
    reports: tuple[Report, ...]
    counts: Counts

    @classmethod
    def from_snapshot(cls, snapshot: Any) -> Process:
        """Raises ValueError for another version or shape."""
        version = snapshot.get("format") if isinstance(snapshot, dict) else None
        if version != FORMAT:
            raise ValueError(f"its format is {version!r}, and this forebay reads {FORMAT}")
        who, pools, counts = map(snapshot.get, ("process", "pools", "counts"))
        if not (
            isinstance(who, dict)
            and isinstance(pools, list)
            and isinstance(counts, dict)
            and all(type(who.get(name)) is kind for name, kind in _IDENTITY.items())
        ):
            raise ValueError("its answer has another shape")
        identity = Identity(**{name: who[name] for name in _IDENTITY})
        return cls(identity, tuple(map(Report.from_json, pools)), counts)


@dataclass(frozen=True, slots=True)
class Application:
    key: str
    title: str
    directory: str
    processes: list[Process]
    pools: list[Report]  # merged across the processes

    def sharing(self, pool: Report) -> int:
        """How many processes have the pool. Its `pids` may repeat from one host to the next."""
        return len({who for who, _ in _parts(pool, self.processes)})


def findings_of(pool: Report, processes: Sequence[Process]) -> list[Finding]:
    """Of the merged pool. If it looks healthy, those of a worker whose trouble the others dilute."""
    if (findings := diagnose(pool)) or len(processes) == 1:
        return findings
    for who, part in _parts(pool, processes):
        if findings := diagnose(part):
            return [replace(each, summary=f"In process {who.pid}: {each.summary}") for each in findings]
    return []


def _parts(pool: Report, processes: Iterable[Process]) -> Iterator[tuple[Identity, Report]]:
    for process in processes:
        for report in process.reports:
            if (report.name, report.server) == (pool.name, pool.server):
                yield process.identity, report


def by_application(processes: Iterable[Process]) -> list[Application]:
    unique = {process.identity.token: process for process in processes if process.reports}
    services = defaultdict(list)
    for process in sorted(unique.values(), key=lambda each: (each.identity.host, each.identity.pid)):
        services[process.identity.host, process.identity.service].append(process)
    groups: defaultdict[str, list[Process]] = defaultdict(list)
    for workers in services.values():  # a worker that has changed directory stays with the others
        groups[Counter(each.identity.application for each in workers).most_common(1)[0][0]] += workers
    applications = (
        Application(
            key,
            group[0].identity.title,
            group[0].identity.directory,
            group,
            merge(report for process in group for report in process.reports),
        )
        for key, group in groups.items()
    )
    return sorted(applications, key=lambda each: (each.title, each.directory, each.key))
