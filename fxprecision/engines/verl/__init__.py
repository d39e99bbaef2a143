"""The plugin for verl: one policy for its actor, its reference and its rollout."""
