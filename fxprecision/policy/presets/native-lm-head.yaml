# An fp32 lm_head switch, off: the head runs in the weight's dtype and is then cast to fp32.
version: 1
rules:
  - role: lm_head
    compute_dtype: native
    output_dtype: [native, float32]
