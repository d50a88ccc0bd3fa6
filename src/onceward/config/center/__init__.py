"""The center: the server that stores configs, sends them to nodes, and tracks what each runs."""
