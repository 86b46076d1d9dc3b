# python tools/train.py -c configs/sft.yaml --device cpu     or: erniekit train configs/sft.yaml
#
# Teaches a small model to turn support messages into JSON tickets, in minutes on two cores.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
fine_tuning: Full

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 512

device: auto
output_dir: output/sft
