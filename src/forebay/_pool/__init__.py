"""The I/O around the scheduler: each sequence written once, and a runtime for threads and for asyncio."""
