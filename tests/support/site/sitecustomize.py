"""Makes Python collect garbage rarely, in each process of a test run. The Makefile selects it.

Importing torch and tracing with Dynamo make millions of objects that stay alive, and the default
thresholds have the collector walk all of them again and again.
"""

import gc

gc.set_threshold(200_000, 20, 100)
