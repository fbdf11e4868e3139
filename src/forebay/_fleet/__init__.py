"""One budget for many processes.

Each pool is a member. It posts what it holds and wants to a coordinator, which only stores things. Whoever
finds that the table has changed deals the slots anew, by the rules in `ledger` and `sharing`.
"""

from forebay._fleet.fleet import Fleet
from forebay._fleet.survey import FleetView, MemberView, survey

__all__ = ["Fleet", "FleetView", "MemberView", "survey"]
