"""A reverse proxy that compacts Responses API conversations. See docs/architecture.md."""
