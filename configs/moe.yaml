# erniekit estimate configs/moe.yaml --memory 80GB && erniekit train configs/moe.yaml
#
# LoRA on ERNIE-4.5-21B-A3B's attention and experts, on one 80 GB GPU. Not yet run on that hardware.

model_name_or_path: baidu/ERNIE-4.5-21B-A3B-PT
stage: SFT
fine_tuning: LoRA
lora_rank: 32

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 8192

device: gpu
compute_type: bf16
recompute: true  # Gradient checkpointing.
output_dir: output/moe
