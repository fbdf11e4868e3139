"""One look at this machine's processes or at a fleet, with the diagnosis of what was seen."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from forebay._errors import Error, Unavailable
from forebay._examine.report import Unseen
from forebay._observe.channel.applications import Application, Process, by_application, findings_of
from forebay._observe.channel.places import chosen_place
from forebay._observe.channel.reader import call
from forebay._observe.evidence import counted
from forebay._observe.finding import Finding
from forebay._observe.report import Report

if TYPE_CHECKING:
    from forebay._fleet import FleetView

_SILENT_AFTER = 3.0
_NAMED = 5


@dataclass(frozen=True, slots=True)
class Source:
    fleet: str | None  # a coordinator's URL; empty for the environment's or this machine's; None for no fleet
    fleet_name: str | None
    timeout: float


@dataclass(frozen=True, slots=True)
class Patient:
    """One pool of one application, across its processes."""

    application: Application
    report: Report
    findings: list[Finding]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.application.key, self.report.name, self.report.server


@dataclass(slots=True)
class Scene:
    applications: list[Application] = field(default_factory=list)
    patients: list[Patient] = field(default_factory=list)
    fleet: FleetView | None = None
    findings: list[Finding] = field(default_factory=list)  # those that belong to no one pool
    unseen: list[Unseen] = field(default_factory=list)
    nothing: str | None = None  # why nothing could be examined

    def of(self, application: Application) -> list[Patient]:
        return [patient for patient in self.patients if patient.application is application]


def look(source: Source) -> Scene:
    """Raises `forebay.Error` if a fleet that was asked for cannot be read."""
    scene, snapshots = Scene(), {}
    if source.fleet is not None or source.fleet_name is not None:
        snapshots = _ask_fleet(source, scene)
        reason = "The fleet has no members. A process joins at its first checkout; check the fleet's name."
    else:
        reason = _ask_machine(source, scene, snapshots)
        if any(os.environ.get(f"FOREBAY_FLEET_{name}") for name in ("URL", "MAX_CONNECTIONS")):
            try:
                snapshots |= _ask_fleet(source, scene)
            except Error as error:
                scene.unseen.append(Unseen("The fleet that the environment names", str(error)))
    processes = []
    for who, snapshot in snapshots.items():
        try:
            processes.append(Process.from_snapshot(snapshot))
        except ValueError as error:
            scene.unseen.append(
                Unseen(f"Process {who}: {error}", "Use the forebay command of its environment.")
            )
    scene.applications = by_application(processes)
    scene.patients = [
        Patient(app, pool, findings_of(pool, app.processes))
        for app in scene.applications
        for pool in app.pools
    ]
    if not scene.patients and not (scene.fleet and scene.fleet.members):
        scene.nothing = "No process could be read." if scene.findings else reason
    return scene


def _ask_machine(source: Source, scene: Scene, snapshots: dict[str, object]) -> str:
    """Returns what to say if no pool comes of it."""
    if (place := chosen_place()) is None:
        return "FOREBAY_CHANNEL switches the channel off, so no process was asked."
    try:
        addresses = place.addresses()
        ours = [address for address in addresses if address.user == os.geteuid()]
        replies = call(place, ours, source.timeout)
    except OSError as error:
        return f"The channel cannot be read: {error}"
    snapshots |= {f"{each.pid} of {each.service}": answer for each, answer in replies.answers.items()}
    if replies.silent:
        scene.findings.append(_not_answering([str(each.pid) for each in replies.silent]))
    if others := [address for address in addresses if address.user != os.geteuid()]:
        scene.unseen.append(
            Unseen(
                f"{counted(len(others), 'process')} of other users",
                f"Run this command as that user, as with sudo -u '#{others[0].user}'.",
            )
        )
    return (
        "Found no forebay pool of this user on this machine. A process appears at its first checkout. "
        "Run this in the application's container, with the same FOREBAY_CHANNEL, or give `forebay doctor` "
        "a server's URL."
    )


def _ask_fleet(source: Source, scene: Scene) -> dict[str, object]:
    from forebay._fleet import Fleet, survey

    try:
        fleet = survey(
            Fleet.named(source.fleet or None, source.fleet_name), reports=True, wait=source.timeout
        )
    except Unavailable as error:
        raise Unavailable(f"The fleet's coordinator cannot be read: {error}.") from error
    scene.fleet = fleet
    scene.findings += _fleet_findings(fleet)
    return {f"{member.id} on {member.host}": member.report for member in fleet.members if member.report}


def _fleet_findings(fleet: FleetView) -> Iterator[Finding]:
    if silent := {
        f"{m.pid} on {m.host}" for m in fleet.members if m.silent_for > _SILENT_AFTER or not m.report
    }:
        yield _not_answering(sorted(silent))
    if len(given := sorted({member.max_connections for member in fleet.members})) > 1:
        yield Finding(
            "fleet-disagrees",
            f"The fleet's members were given max_connections from {given[0]} to {given[-1]}. "
            f"{fleet.limit} is in force.",
            "Give every member the same number. A deploy that changes it ends this by itself.",
            "A restart of those that differ.",
            {"lowest": given[0], "highest": given[-1], "in_force": fleet.limit},
        )
    if fleet.held > fleet.limit:
        yield Finding(
            "fleet-over-budget",
            f"The fleet holds {fleet.held} slots of {fleet.limit}.",
            "After the budget is lowered, this lasts until the leases end. If it goes on, end the longest.",
            "Until then the server may refuse connections.",
            {"held": fleet.held, "max_connections": fleet.limit},
        )


def _not_answering(who: list[str]) -> Finding:
    names = ", ".join(who[:_NAMED]) + (f" and {len(who) - _NAMED} more" if len(who) > _NAMED else "")
    return Finding(
        "not-answering",
        f"{counted(len(who), 'process')} did not answer in time: {names}. One that is stopped, or stuck in "
        "native code, keeps its connections, and the figures leave them out.",
        "Resume or end it. On a machine that is only slow, raise --timeout.",
        "Ending it fails the requests that it holds.",
        {"processes": len(who)},
    )
