"""Requests that name a stored response in place of their history."""
