"""The operator's side: reading files, checking them, and asking the center."""
