"""The ways to make a replacement: one module each, behind `interface.py`, listed in `table.py`."""
