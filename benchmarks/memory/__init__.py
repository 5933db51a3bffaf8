"""What the memory settings save and cost, and how well a plan foresees it."""
