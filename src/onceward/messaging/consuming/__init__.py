"""A consumer's parts. A feeder thread talks to the broker; a worker runs the handler."""
