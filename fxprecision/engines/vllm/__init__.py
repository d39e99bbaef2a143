"""The vLLM plugin. `plugin` loads in every vLLM process; the rest only where a policy is given."""
