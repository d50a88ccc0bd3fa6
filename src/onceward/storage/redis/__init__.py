"""Redis as a store: one server, a cluster, or a primary that Sentinel names."""

KEY_PREFIX = b"onceward:key:"
