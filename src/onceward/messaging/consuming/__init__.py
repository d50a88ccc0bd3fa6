"""A running consumer: a fetcher thread talks to the broker, and a worker runs the handler."""
