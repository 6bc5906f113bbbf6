"""Metrics, the incident log and Events on pods."""
