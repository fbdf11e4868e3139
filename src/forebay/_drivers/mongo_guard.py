"""Finds the commands that name a database other than the handle's. It stops accidents, not attacks."""

from collections.abc import Iterator, Mapping
from typing import Any

from forebay._errors import TenantMismatch

# What may go to `admin`: it concerns the handle's own session or collections, or no data at all.
_FOR_ADMIN = frozenset(
    {"committransaction", "aborttransaction", "renamecollection", "ping", "hello", "ismaster", "buildinfo"}
)


def elsewhere() -> TenantMismatch:
    return TenantMismatch(
        "this handle reaches only the database that it was lent for; ask the pool for the other one"
    )


def check_command(own: str, database: str, command: Mapping[str, Any]) -> None:
    verb = next(iter(command), "")
    name = verb.lower()
    if database != own and not (database == "admin" and name in _FOR_ADMIN):
        raise elsewhere()
    if name == "aggregate":
        named = list(_in_pipeline(command.get("pipeline")))
    elif name == "mapreduce":
        named = list(_in_target(command.get("out")))
    elif name == "renamecollection":
        named = [database_of(command[verb]), database_of(command.get("to"))]
    else:
        return
    if any(other != own for other in named):
        raise elsewhere()


def database_of(namespace: object) -> str:
    return str(namespace).partition(".")[0]


def _in_pipeline(pipeline: object) -> Iterator[object]:
    for stage in pipeline if isinstance(pipeline, list | tuple) else ():
        for operator, body in stage.items() if isinstance(stage, Mapping) else ():
            if not isinstance(body, Mapping):
                continue
            if operator in ("$out", "$merge", "$lookup", "$graphLookup", "$unionWith"):
                for target in (body, body.get("into"), body.get("from")):
                    yield from _in_target(target)
                yield from _in_pipeline(body.get("pipeline"))
            elif operator == "$facet":
                for branch in body.values():
                    yield from _in_pipeline(branch)


def _in_target(target: object) -> Iterator[object]:
    if isinstance(target, Mapping) and "db" in target:
        yield target["db"]
