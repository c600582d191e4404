"""What runs in a rank process: the phases of an item, and its fixtures."""
