"""Who holds the history, and who compacts it: one class for each case."""
