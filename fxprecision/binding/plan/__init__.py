"""What `apply` works out once, from recorded runs of the model."""
