"""The outbox: rows that commit with their sender's transaction, and the readers of those rows."""
