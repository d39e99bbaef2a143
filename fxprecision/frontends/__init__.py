"""The ways into the passes: Dynamo, Inductor, a recorded run, and the checks on the result."""
