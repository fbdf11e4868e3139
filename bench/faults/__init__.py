"""Faults and healthy loads on a real PostgreSQL server, for the benchmark of diagnosis and its tests."""
