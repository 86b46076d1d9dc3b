# erniekit doctor --device xpu && erniekit train configs/ernie_xpu.yaml
#
# ERNIE-4.5-0.3B on a Kunlunxin XPU. Needs paddlepaddle-xpu. Not yet run on that hardware.

model_name_or_path: baidu/ERNIE-4.5-0.3B-PT
# Without Hugging Face: model_name_or_path=PaddlePaddle/ERNIE-4.5-0.3B-PT download_hub=modelscope
stage: SFT
fine_tuning: Full

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 1024

device: xpu
compute_type: bf16
output_dir: output/ernie_xpu
