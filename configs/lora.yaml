# erniekit train configs/lora.yaml
#
# The same task as sft.yaml, with LoRA. `erniekit export output/lora` merges the adapter.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
fine_tuning: LoRA

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 512

output_dir: output/lora
