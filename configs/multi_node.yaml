# On the first machine:  erniekit train configs/multi_node.yaml master=FIRST_HOST:8090 node_rank=0
# On the second:         erniekit train configs/multi_node.yaml master=FIRST_HOST:8090 node_rank=1
#
# Each machine needs the data and the model. Only the first machine writes output_dir.
# With the `master` below, both commands run on one machine.

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: SFT
fine_tuning: Full

train_dataset_path: examples/data/tickets-train.jsonl
eval_dataset_path: examples/data/tickets-eval.jsonl
max_seq_len: 512

nnodes: 2
nproc_per_node: auto
master: 127.0.0.1:8090
output_dir: output/multi_node
