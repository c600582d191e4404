"""Events in, a verdict and its text out. Pure: no torch, no processes, no clock."""
