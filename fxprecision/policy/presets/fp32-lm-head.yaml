# An fp32 lm_head switch, on: fp32 logits with no fp32 copy of the weight.
version: 1
rules:
  - role: lm_head
