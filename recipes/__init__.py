"""The shipped recipes, installed as `easydp.recipes`."""
