"""What every capability runs on: flows, background work, semaphores, leases and backoff."""
