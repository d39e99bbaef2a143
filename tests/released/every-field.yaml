version: 1
rules:
  - role: router
    targets: ["model.layers.*.mlp.gate"]
    ignore: ['re:model\.layers\.[01]\..*']
    weight_dtype: bfloat16
    compute_dtype: native
    output_dtype: [bfloat16, float32]
    bias_dtype: logits
    grad_dtype: bfloat16
    batch_invariant: true
  - role: lm_head
    output_dtype: keep
contracts:
  - op: "mylib::fused_moe"
    arguments: {routing_logits: float32, routing_bias: "like:routing_logits"}
    on_mismatch: error
