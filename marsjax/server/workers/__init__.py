"""The processes in which users' agents run.

The trainer (`pool.py`) starts a fresh interpreter, the template (`template.py`), and sends it the
agent (`pickling.py`). The template loads that once, and forks a worker (`worker.py`) for each
rollout that runs at the same time. The trainer itself is never forked, since it has JAX's threads.
"""
