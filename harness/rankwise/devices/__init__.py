"""The devices that ranks compute on: the simulated one, and leased GPUs."""
