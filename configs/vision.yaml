# make train-vision     or: python examples/draw_receipts.py output/receipts
#                           erniekit train configs/vision.yaml
#
# Teaches a small vision model to answer questions about receipts, in minutes on two cores.

model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
stage: VL-SFT
fine_tuning: LoRA
freeze_config: freeze_vision freeze_aligner  # The vision encoder and the projector.

train_dataset_path: output/receipts/train.jsonl
eval_dataset_path: output/receipts/eval.jsonl
max_pixels: 262144  # One tile of 512 x 512.
max_seq_len: 384

eval_metrics: exact_match, edit_distance
num_train_epochs: 2

device: auto
output_dir: output/vision
