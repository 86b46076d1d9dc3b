# erniekit train configs/pretrain.yaml
#
# Continued pre-training on plain documents, without a chat template.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: PT
fine_tuning: Full

train_dataset_path: examples/data/help-pages.jsonl
eval_split: 0.2
max_seq_len: 256

output_dir: output/pretrain
