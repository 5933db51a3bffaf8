"""Saving and loading state on any layout. `manifest` and `folder` need no torch, so the launcher can use them."""
