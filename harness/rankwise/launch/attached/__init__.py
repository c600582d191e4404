"""Ranks on the machines of a torchrun job.

Each launched process forks one rank a test, and relays it to the process of rank 0, which holds
the one supervisor.
"""
