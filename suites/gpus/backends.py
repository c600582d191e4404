"""The backends that carry cuda tensors by NCCL. `--rank-backend` picks among them."""

NCCL = ["nccl", "nccl-only"]
