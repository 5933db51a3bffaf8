"""EasyDataParallel: ready -> reduce -> update -> gather -> free."""
