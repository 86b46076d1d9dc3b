# erniekit train configs/multi_gpu.yaml
#
# Data-parallel training on all visible GPUs. Needs paddlepaddle-gpu. Not yet run on that hardware.
# The steps are the same on any number of GPUs. It takes thousands of rows to keep them all busy.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
fine_tuning: Full

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 512

device: gpu
nproc_per_node: auto
compute_type: bf16
sharding: stage1  # ZeRO-1: shards the optimizer state.
output_dir: output/multi_gpu
