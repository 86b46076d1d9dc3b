# erniekit train configs/lora.yaml
#
# The job of sft.yaml with LoRA. `erniekit export output/lora` merges the adapter into the model.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
fine_tuning: LoRA
lora_rank: 16

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 512

num_train_epochs: 1
learning_rate: 1e-3
lr_scheduler_type: cosine

output_dir: output/lora
