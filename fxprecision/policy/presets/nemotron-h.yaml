# Nemotron-H: bf16 operands with no upcast; logits and selection bias in fp32.
version: 1
rules:
  - role: router
    compute_dtype: bfloat16
    output_dtype: float32
    bias_dtype: float32
