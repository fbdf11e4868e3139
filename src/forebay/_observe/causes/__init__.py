"""The rules of diagnosis. Each reads the evidence, and yields a verdict for each fault that it finds."""
