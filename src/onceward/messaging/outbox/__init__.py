"""The outbox: rows that commit with their sender's transaction, and those who read them."""
