"""Histories: fingerprints, the memo, cut points and token counts. No I/O."""
