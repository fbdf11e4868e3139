"""Programs for the faults that need a process of their own. Each takes a URL, then "async" or "threads"."""
