"""`forebay tune`: throughput and latency against the number of connections, on the user's own server."""
