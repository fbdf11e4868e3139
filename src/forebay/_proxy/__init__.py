"""`forebay proxy`: the scheduler on the PostgreSQL wire."""
