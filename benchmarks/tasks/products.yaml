# A local task for `fxprecision eval --include-path benchmarks/tasks`. It needs no download.
task: products
custom_dataset: !function products.items
test_split: test
output_type: multiple_choice
doc_to_text: "{{a}} * {{b}} ="
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
