"""What a kernel does with its finished logits. `base.Tail` says what each tail provides."""
