"""The policy inside other people's engines. Each module loads only where its engine is."""
