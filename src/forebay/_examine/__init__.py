"""`forebay doctor URL`: a read-only look at a server's connections."""

from forebay._errors import ConfigError
from forebay._examine import mongodb, mysql, pgbouncer, postgres
from forebay._examine.pressure import refused_login
from forebay._examine.report import Advice, Examination, Table, Unseen
from forebay._examine.visit import ServerFull, require_driver
from forebay._tenancy.targets import Target, Template
from forebay._tenancy.urls import PLACEHOLDER, parse

__all__ = ["Advice", "Examination", "Table", "Unseen", "examine"]

LONGEST_WATCH = 60

_EXAMINERS = {
    "postgresql": ("PostgreSQL", postgres.examine),
    "pgbouncer": ("PgBouncer", pgbouncer.examine),
    "mysql": ("MySQL", mysql.examine),
    "mongodb": ("MongoDB", mongodb.examine),
}
# Causes before their effects: an idle transaction makes queries slow, and slow queries fill the server.
_WORST_FIRST = (
    "unreachable",
    "idle-in-transaction",
    "held-outside-database",
    "slow-queries",
    "server-limit",
    "undersized",
    "pool-per-request",
    "tenant-churn",
)


def examine(url: str, seconds: float = 2.0) -> Examination:
    """Raises `forebay.Error`, with a message fit to show, if the server cannot be examined."""
    if not 0 < seconds <= LONGEST_WATCH:
        raise ConfigError(f"a server is watched for more than 0 and at most {LONGEST_WATCH} seconds")
    address = parse(url)
    login = address.login
    if login.family not in _EXAMINERS:
        raise ConfigError("SQLite has no server to examine; run forebay doctor without a URL")
    if address.database:
        Template(Target(url))  # refuses a misspelt placeholder
    if PLACEHOLDER in (login.user or ""):
        raise ConfigError("the URL's user holds {tenant}; write one tenant's name there, or another login")
    is_console = login.family == "postgresql" and address.database == pgbouncer.CONSOLE
    product, examiner = _EXAMINERS["pgbouncer" if is_console else login.family]
    if examiner is not postgres.examine:  # which chooses between two drivers
        require_driver(login)
    try:
        found = examiner(address, seconds)
    except ServerFull as refusal:
        found = Examination(product, login.server, 0.0, findings=[refused_login(str(refusal))])
        mend = "Log in as an administrator, for whom the server keeps slots, to see who holds the others."
        found.unseen.append(Unseen("Everything else: the login was refused.", mend))
    found.findings.sort(key=lambda finding: _WORST_FIRST.index(finding.code))
    return found
