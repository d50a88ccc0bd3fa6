"""The operator's side of config: reading files, checking them, and sending them to the center."""
