"""Recall: the model gets back what compaction set aside. No I/O."""
