# python tools/train.py -c configs/sft.yaml --device cpu     or: erniekit train configs/sft.yaml
#
# Teaches a small model to turn support messages into JSON tickets, in minutes on two cores.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
fine_tuning: Full

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 512

eval_metrics: json_fields, exact_match
max_new_tokens: 48

num_train_epochs: 1
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 2

device: auto
output_dir: output/sft
