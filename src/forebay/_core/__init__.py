"""The scheduler. It pools opaque objects, takes `now` as an argument, and does no I/O."""

from forebay._core.model import BACKGROUND, Failure, Lane, Limits, Outcome, Reason, Route, Slot, State, Ticket
from forebay._core.outages import current as current_outage
from forebay._core.scheduler import Scheduler

__all__ = [
    "BACKGROUND",
    "Failure",
    "Lane",
    "Limits",
    "Outcome",
    "Reason",
    "Route",
    "Scheduler",
    "Slot",
    "State",
    "Ticket",
    "current_outage",
]
