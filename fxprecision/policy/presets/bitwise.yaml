# As `reproducible`, and so is all between the sites: a sampler and a trainer get the same bits.
version: 1
rules:
  - role: router
    batch_invariant: true
  - role: lm_head
    batch_invariant: true
  - role: body
    batch_invariant: true
