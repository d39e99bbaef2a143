"""`apply`, its handle, and the code that a bound model runs."""
