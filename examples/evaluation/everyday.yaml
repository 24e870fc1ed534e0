# A multiple-choice task for lm-eval. Its questions are model-written and model-labelled: it shows the set-up, and
# is too small to rank models.
task: everyday
dataset_path: json
dataset_kwargs:
  data_files:
    test: everyday.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
