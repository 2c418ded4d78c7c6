"""The proxy itself: HTTP and WebSocket on one request path, and the client for the upstream."""
