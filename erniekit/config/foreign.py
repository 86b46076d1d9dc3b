"""Config keys of other tools: aliases, hints, keys without effect, and unsupported features.

ERNIEKit's and PaddleFormers' configs run as they are, unless they ask for something unsupported.
Keys of other trainers are errors that say what to write instead.
"""

import re
from fnmatch import fnmatchcase

ALIASES = {"per_device_train_batch_size": "batch_size", "eval_strategy": "evaluation_strategy"}
#: Values of `compute_type` that may also be written as a switch, as in `bf16: true`.
PRECISION_SWITCHES = ("bf16", "fp16")

#: What other tools call our settings, for "did you mean". A key is here only if its value means
#: the same under our name. One that differs in its unit or its reach belongs in KEY_HINTS.
OTHER_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "model": "model_name_or_path",
    "model_revision": "revision",
    "model_name": "model_name_or_path",
    "model_path": "model_name_or_path",
    "base_model": "model_name_or_path",
    "train_file": "train_dataset_path",
    "data_path": "train_dataset_path",
    "dataset_path": "train_dataset_path",
    "train_dataset": "train_dataset_path",
    "validation_file": "eval_dataset_path",
    "torch_dtype": "compute_type",
    "dtype": "compute_type",
    "compute_dtype": "compute_type",
    "r": "lora_rank",
    "lora_r": "lora_rank",
    "lr_scheduler": "lr_scheduler_type",
    "num_warmup_steps": "warmup_steps",
    "examples_per_step": "samples_per_step",
    "rows_per_step": "samples_per_step",
    "max_seq_length": "max_seq_len",
    "max_length": "max_seq_len",
    "cutoff_len": "max_seq_len",
    "gradient_checkpointing": "recompute",
    "val_size": "eval_split",
    "split_dataset_ratio": "eval_split",
    "val_dataset": "eval_dataset_path",
    "finetuning_type": "fine_tuning",
    "train_type": "fine_tuning",
    "pref_loss": "loss_type",
    "pref_beta": "beta",
    "pref_ftx": "sft_loss_ratio",
    "dpo_label_smoothing": "label_smoothing",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "use_rslora": "rslora",
    "loraplus_lr_ratio": "lora_plus_scale",
    "default_system": "system",
    "system_prompt": "system",
    "neat_packing": "packing",
    "early_stopping_steps": "early_stopping_patience",
    "metrics": "eval_metrics",
    "interleave_probs": "train_dataset_prob",
    "lora_target": "lora_target_modules",
    "target_modules": "lora_target_modules",
    "adapters": "adapter_name_or_path",
    "lora_path": "adapter_name_or_path",
    "additional_target": "modules_to_save",
    "freeze_parameters": "freeze_modules",
    "add_special_tokens": "new_special_tokens",
    "image_max_pixels": "max_pixels",
    "image_min_pixels": "min_pixels",
    "media_dir": "image_root",
    "router_aux_loss_coef": "moe_aux_loss_lambda",
}

#: Another tool's key -> how to get the same effect here.
KEY_HINTS = {
    **dict.fromkeys(
        ("quantization_bit", "quantization_method", "quant_bits", "load_in_4bit", "load_in_8bit"),
        "Write compute_type: nf4 for 4 bits, or wint8 for 8.",
    ),
    "dataset": "Name the files themselves in train_dataset_path.",
    "eval_dataset": "Name the files themselves in eval_dataset_path.",
    **dict.fromkeys(
        ("max_train_samples", "max_eval_samples"),
        "max_samples limits the rows of each source, for training and evaluation alike.",
    ),
    **dict.fromkeys(
        ("train_batch_size", "micro_batch_size", "total_batch_size"),
        "Write samples_per_step, with the examples in one update over all ranks.",
    ),
    "tokenized_path": "Tokenised data is cached by itself, in cache_dir. Remove it.",
    "early_stop_interval": "Write early_stopping_patience, which counts evaluations.",
    "generation_max_length": "Write max_new_tokens, which does not count the prompt.",
    "trainable_parameters": "Name whole modules in modules_to_save.",
    "pure_bf16": "Write compute_type: bf16.",
    **dict.fromkeys(
        ("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model"),
        "Write freeze_config, with any of freeze_vision, freeze_aligner and freeze_lm.",
    ),
    "plot_loss": "Curves always go to report.html and metrics.jsonl. Remove it.",
    "use_swanlab": "Write report_to: swanlab.",
    "run_name": "A run is named after its output_dir, or by WANDB_NAME or SWANLAB_EXP_NAME.",
    **dict.fromkeys(
        ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_parameters_ratio"),
        "Write fine_tuning: Full, and what stays as it is in freeze_modules, as in layers.0-11.",
    ),
    "resize_vocab": "new_special_tokens grows the vocabulary where it has to. Remove it.",
    "create_new_adapter": "Merge the old one with `erniekit export`, and tune that model.",
    "template": "The model's own is used. Remove it, or name a Jinja file in chat_template.",
    "enable_thinking": "Write chat_template_kwargs: {enable_thinking: false}, or true.",
    "from_aistudio": "Write download_hub: aistudio.",
    "from_modelscope": "Write download_hub: modelscope.",
    "predict_with_generate": "Name scores in eval_metrics, as in eval_metrics: rouge_l.",
    "compute_accuracy": "Each evaluation gives eval_token_accuracy. Remove it.",
    "do_predict": "Run `erniekit predict TARGET FILE --output answers.jsonl`. Remove it.",
    "mask_history": "Write train_turns: last.",
    "dataset_dir": "Name the files themselves in train_dataset_path.",
    "deepspeed": "Write sharding: stage1, stage2 or stage3.",
    "resume_from_checkpoint": "A run resumes from its output_dir by itself. Remove it.",
    "overwrite_cache": "An index is built again whenever its data changes. Remove it.",
    "preprocessing_num_workers": "Indexing uses the cores that there are. Remove it.",
    "flash_attn": "The fastest attention that the device has is used. Remove it.",
    "trust_remote_code": "No model's own code is ever run. Remove it.",
}

#: Learning rates of the vision encoder. They are accepted only if it is frozen.
VISION_RATES = ("vit_lr_ratio", "visual_ld")

#: Hints on speed, memory and file layout. None of them changes a result.
INERT = (
    "num_samples_each_epoch",
    "fuse_*",
    "use_fused_*",
    "use_sparse_head_and_loss_fn",
    "use_flash_attention",
    "use_sparse_flash_attn",
    "use_attn_mask_start*_row_indices",
    "greedy_intokens",
    "release_grads",
    "distributed_dataloader",
    "dataloader_num_workers",
    "per_device_eval_batch_size",
    "recompute_use_reentrant",
    "recompute_granularity",
    "unified_checkpoint*",
    "disable_ckpt_quant",
    "use_sp_callback",
    "prefetch_factor",
    "pre_alloc_memory",
    "padding",
    "convert_from_hf",
    "save_to_hf",
    "multimodal",
    "use_moe",
    "use_recompute_moe",
    "use_recompute_loss_fn",
    "pad_to_max_seqlen",
    "serialize_output",
    "same_data",
    "gc_interval",
    "sharding_parallel_config",
    "sharding_comm_buffer_size_mb",
    "save_sharding_stage1_model_include_freeze_params",
    "tensorwise_offload_optimizer",
    "moe_gate_lr_ratio",  # ERNIEKit applies it to layer 0 alone, which has no router in ERNIE 4.5.
    *VISION_RATES,
    "moe_multimodal_dispatch_use_allgather",
    "moe_with_send_router_loss",
    "moe_use_hard_gate",  # A model with experts for images always keeps them apart from text.
    # The model's own template and image processor decide these.
    "sft_replace_ids",
    "sft_image_normalize",
    "sft_image_rescale",
    "image_dtype",
    # These matter only together with a value that the table below refuses.
    "sequence_parallel",
    "tensor_parallel_config",
    "pipeline_parallel_config",
    "virtual_pp_degree",
    "pp_need_data*",
    "disable_pipeline_warmup",
    "text_dataset_prob",
    "modality_ratio",
    "add_sys_token",
    "trigger_data_prob",
    "drop_history_with_k",
    "render_timestamp",
    "one_sample_in_one_seq",
    "dropout_warmup_steps",
    "multi_token_pred_lambda",
    "use_recompute_mtp",
)

_DATA_PARALLEL = "Set it to 1, and spread the work with nproc_per_node, sharding or LoRA."
_WHOLE_LAYERS = "Remove the key. `sharding: stage3` divides the experts' weights between ranks."

#: Key pattern -> the accepted values, which turn the feature off, and the hint for any other.
REFUSED = {
    "tensor_parallel_degree": (("1", "-1"), f"Tensor parallelism is not built. {_DATA_PARALLEL}"),
    "*pipeline_parallel_degree": (
        ("1", "-1"),
        f"Pipeline parallelism is not built. {_DATA_PARALLEL}",
    ),
    "*_parallel_degree": (("1", "-1"), f"This parallelism is not built. {_DATA_PARALLEL}"),
    "*_dropout_prob": (("0",), "Dropout in the decoder is not built. Set it to 0."),
    "optim": (("adamw", "adamw_custom", "adamw_torch"), "Only AdamW is built. Set it to adamw."),
    "continue_training": (("true",), "Training from random weights is not built. Remove the key."),
    "weight_quantize_algo": ((), "Remove the key, and write compute_type: wint8 or nf4."),
    "moe_group": (("mp", "dummy"), f"Expert parallelism is not built. {_WHOLE_LAYERS}"),
    "moe_group_experts": (("false",), "Routing within groups is not built. Set it to false."),
    "moe_use_aux_free_update_coef": (("0",), "The correction bias is never updated. Set it to 0."),
    "*moe*": ((), "A router has no settings but the moe_* ones of docs/settings.md. Remove it."),
    "*expert*": (("false",), f"Expert parallelism is not built. {_WHOLE_LAYERS}"),
    "num_nextn_predict_layers": (
        ("0",),
        "Multi-token prediction is not trained, and its weights are copied. Set it to 0.",
    ),
    "from_scratch": (("0", "false"), "Training from random weights is not built. Set it to 0."),
    "use_pic_id": (("false",), "Images are numbered only if the template does it. Remove it."),
    "variable_resolution": (
        ("1", "true"),
        "Images keep their aspect ratio. Remove the key, and bound their size with max_pixels.",
    ),
    "text_dataset_path": (
        (),
        "Rows of text mix with rows of images. Add the files to train_dataset_path, with their "
        "weights in train_dataset_prob.",
    ),
    "*video*": ((), "Video is not built. Give frames as images, and remove the key."),
    "*vit_*": ((), "The vision encoder has no settings but freeze_config. Remove the key."),
}

#: Settings of ours for which ERNIEKit knows more values: key -> value pattern -> hint.
REFUSED_VALUES = {
    "compute_type": dict.fromkeys(
        ("*int4*", "int8", "*fp[48]*"),
        "Of the quantised types, wint8 and nf4 are built. Use one of those.",
    ),
    "chat_template": dict.fromkeys(
        ("ernie_vl", "ernie_vl_thinking"),
        "The model's own template is used. Remove the key, or override it with chat_template=null.",
    ),
}


#: Other tools' configs for text have keys with these words, left empty.
_IGNORED_IF_UNSET = ("vision", "image", "multimodal")


def is_foreign(key: str, value: object) -> bool:
    """Whether the key is a known one of another tool, to be ignored or refused with a reason."""
    if value is None and any(word in key for word in _IGNORED_IF_UNSET):
        return True
    if any(fnmatchcase(key, pattern) for pattern in INERT):
        return True
    pattern = next((pattern for pattern in REFUSED if fnmatchcase(key, pattern)), None)
    if pattern is None:
        return False
    # A refusal names a feature, so its word must begin one of the key's: `davit_x` is no `vit_`.
    word = pattern.strip("*_")
    return f"_{word}" in f"_{key}" or refusal(key, value, is_ours=False) is None


def refusal(key: str, value: object, is_ours: bool) -> str | None:
    """Return why this value is not supported, or None if it is. `is_ours`: `key` is a setting."""
    spelled = str(value).lower()
    if is_ours:
        hints = REFUSED_VALUES.get(key, {})
        return next((hints[p] for p in hints if fnmatchcase(spelled, p)), None)
    if value is None or any(fnmatchcase(key, pattern) for pattern in INERT):
        return None
    harmless, hint = next(REFUSED[p] for p in REFUSED if fnmatchcase(key, p))
    return None if re.sub(r"\.0*$", "", spelled) in harmless else hint
