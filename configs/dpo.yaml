# erniekit train configs/dpo.yaml
#
# DPO with LoRA: teaches the model to prefer helpful support replies to curt ones.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: DPO
fine_tuning: LoRA

train_dataset_path: examples/data/replies-dpo.jsonl
eval_split: 0.15
max_seq_len: 512

loss_type: sigmoid
beta: 0.1
normalize_logps: false

output_dir: output/dpo
