"""Running a policy inside other projects: what they share, and a folder for each."""
