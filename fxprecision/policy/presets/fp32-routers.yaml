# fp32 results at every router; the head is left as it is.
version: 1
rules:
  - role: router
