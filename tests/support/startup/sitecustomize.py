"""Runs in each Python process that the tests start. Collecting garbage less often speeds up its imports."""

import gc

gc.set_threshold(50_000)
