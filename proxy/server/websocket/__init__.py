"""Requests and replies as frames on a WebSocket."""
