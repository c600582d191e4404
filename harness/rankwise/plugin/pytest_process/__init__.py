"""What runs in the pytest process: waiting for the ranks, and reporting what they did."""
