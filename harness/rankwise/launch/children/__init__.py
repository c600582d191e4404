"""Adopts the children that a test starts with `multiprocessing`, whatever launcher is on top.

The launcher stays in charge: it starts, feeds and joins its processes, and gets their results.

- `warm` has a child forked from a template (`child_server`), where it would be a new interpreter.
  The first template imports torch while pytest does (`head_start`).
- `arming` runs in every child, warm or not, and has it report each world that it joins.
- `watcher` hears those reports, keeps a `World` for each, and frees a `caller` that would hang.
"""
