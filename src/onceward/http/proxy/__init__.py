"""The leased middleware as a reverse proxy, for services in other languages."""
