"""What happened and what it cost: prices, the baseline, metrics and each conversation's account."""
