"""The one place where rankwise gets between torch.distributed and its backends.

Each thing that can be intercepted has a chain of hooks (`hooks.py`):

    calls.add_hook          a collective or a message
    groups.add_hook         the making of a group
    waits.add_hook          a method of `Work` or `Future`, such as `wait`
    waits.add_tensor_hook   the wait for a functional collective

Importing this package changes nothing. A chain's first hook patches torch, for the life of the
process. This layer knows nothing of ranks: a hook finds the running rank for itself.
"""
