"""Kills a run again and again, and checks that it ends as an undisturbed one does."""
