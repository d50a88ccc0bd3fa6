"""`onceward demo`."""
