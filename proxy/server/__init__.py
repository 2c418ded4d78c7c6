"""Sockets only: they supply the driver's bytes and take them."""
