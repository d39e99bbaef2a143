# As `accurate`, and a token's result has the same bits alone or in any batch.
version: 1
rules:
  - role: router
    batch_invariant: true
  - role: lm_head
    batch_invariant: true
