"""From a report, of one process or of many, to its findings. It reads nothing but the report."""

from forebay._observe.causes import crowding, holding, supply
from forebay._observe.evidence import MATERIAL, Evidence
from forebay._observe.finding import Finding
from forebay._observe.report import Report

# Each of these accounts for a different part of the connections' time.
_WHAT = (
    holding.leak,
    holding.idle_in_transaction,
    holding.nested_acquire,
    holding.held_outside_database,
    holding.slow_queries,
    crowding.tenant_churn,
)
# Each of these is the reason for a queue by itself.
_WHY = (
    crowding.background_starvation,
    crowding.noisy_tenant,
    crowding.tenant_sweep,
    supply.unreachable,
    supply.server_limit,
    supply.pool_per_request,
)


def diagnose(report: Report) -> list[Finding]:
    """Worst first. A healthy pool has none."""
    evidence = Evidence(report)
    verdicts = [verdict for rule in (*_WHAT, *_WHY) for verdict in rule(evidence)]
    explained = sum(verdict.weight for verdict in verdicts if verdict.weight >= MATERIAL) >= 0.5
    verdicts += supply.too_much_traffic(evidence, explained)
    verdicts.sort(key=lambda verdict: (-verdict.weight, verdict.finding.code, verdict.finding.site or ""))
    return [verdict.finding for verdict in verdicts]
