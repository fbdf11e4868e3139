"""What a SQL text does to the session that runs it, and how to quote text for each server.

The classifier is an allow-list: `Effect.NONE` needs every statement, and every function that it
calls, to be known as harmless. It reads only the text, so it cannot see:

- code that runs unnamed: triggers, rules, views, policies, column defaults, user-defined
  operators and casts, and PostgreSQL's `row.function` notation;
- a user's function that takes the name of a built-in or a keyword;
- what ordinary statements leave: `lastval()` after a serial default, `LAST_INSERT_ID()`, row
  counts, warnings, and the empty value that a custom setting keeps after `SET LOCAL`;
- SQL that a driver splices in afterwards. A placeholder is taken to stand for one value.

So the pool resets in full between tenants whatever the classifier says.
"""

from forebay._sql.dialect import MYSQL, POSTGRESQL, SQLITE, Dialect
from forebay._sql.grammar import Effect

__all__ = ["MYSQL", "POSTGRESQL", "SQLITE", "Dialect", "Effect"]
