"""The databases behind `store/backend.py`."""
