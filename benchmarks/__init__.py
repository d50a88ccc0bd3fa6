"""Each benchmark runs beside its peers, on private loopback servers: `make bench`."""
