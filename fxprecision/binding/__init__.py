"""Binding a policy to a model, so that it holds in eager and compiled code alike."""
