"""What every GPU source shares: addresses, the inventory and metric names."""
