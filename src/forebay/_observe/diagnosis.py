"""From a report to its findings."""

from forebay._observe.finding import Finding
from forebay._observe.report import Report


def diagnose(report: Report) -> list[Finding]:
    return []
