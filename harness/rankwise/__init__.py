"""Test PyTorch distributed code on N ranks."""
