"""Python runs this at the start of the tests' processes, which would spend a sixth of their time collecting garbage.

Simulated hosts do not get it, so their jobs run and exit as a user's do.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
