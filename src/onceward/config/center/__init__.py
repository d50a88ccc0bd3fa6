"""The center: the server that keeps configs, sends them to nodes, and knows who runs what."""
