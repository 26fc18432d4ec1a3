"""Starts the parts: the actor pool, `towerfeed serve` and the local service. Not public API."""
