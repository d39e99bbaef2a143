# The cheap baseline that `compare` measures: operands and logits rounded to bf16.
version: 1
rules:
  - role: router
    compute_dtype: bfloat16
    output_dtype: [bfloat16, float32]
  - role: lm_head
    compute_dtype: bfloat16
    output_dtype: [bfloat16, float32]
