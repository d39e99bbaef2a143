import gc

# Importing torch and tracing make many objects that live long. This reaches child processes that
# run a module of the tests, too.
gc.set_threshold(50_000)
