# GLM-4.5 and GLM-4.5V: the whole gate in fp32. The head is left as the model has it.
version: 1
rules:
  - role: router
    weight_dtype: float32
    compute_dtype: float32
    output_dtype: float32
    bias_dtype: float32
