"""Runs `flower-superlink` with the long poll, which hands a waiting site its message at once.

Users' systemd units start this module by its name.
"""

from fedmoo_app.flower.internals import run_superlink

if __name__ == "__main__":
    run_superlink()
