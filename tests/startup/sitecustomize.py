"""Runs first in the Python processes that tests start, as conftest.py puts this folder on their PYTHONPATH.

Most of them import torch, work for a moment and exit. Searching torch's objects for garbage, during the import and
again at exit, takes a sixth of their time. A test that replaces PYTHONPATH gets a stock interpreter.
"""

import atexit
import gc

gc.set_threshold(gc.get_threshold()[0], 2000, 1000)
atexit.register(gc.freeze)
