"""Finds wrong numbers: `compare` and `assert_replicated`. It needs only torch.distributed."""
