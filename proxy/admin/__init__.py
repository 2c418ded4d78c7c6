"""The admin port: metrics, probes, the API and the page."""
