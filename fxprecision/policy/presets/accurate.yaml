# fp32 results at every router and head. The default.
version: 1
rules:
  - role: router
  - role: lm_head
