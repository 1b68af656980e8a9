"""Censored times to an event."""
