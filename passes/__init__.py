"""Graph passes, one a file. `runner.PASSES` gives their order."""
