"""Recorded conversations, run through the real engine against a simulated provider."""
