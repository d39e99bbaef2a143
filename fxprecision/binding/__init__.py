"""What a bound model runs, in eager and compiled code alike."""
