"""Runs in each Python process that the tests start. Collecting garbage less often makes the imports a fifth faster."""

import gc

gc.set_threshold(50_000)
