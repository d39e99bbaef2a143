"""The body: a table of the ATen ops between the sites, and running a torch call under it."""
