"""Padding-free attention and losses without full logits."""
