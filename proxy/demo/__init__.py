"""Simulated agents and a simulated provider, to show a real proxy at work with no key."""
