"""`onceward check`, which grades an HTTP API from outside. Only the command is public."""
