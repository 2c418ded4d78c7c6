"""What a provider is known to take: configured, or learned from its answers."""
