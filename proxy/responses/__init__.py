"""The wire format of the Responses API. No I/O."""
