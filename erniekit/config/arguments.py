"""Every setting, with its default and meaning. docs/settings.md is generated from this file."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from erniekit import registry
from erniekit.config import validators as valid
from erniekit.config.validators import Mark, Section, one_of, setting
from erniekit.errors import ConfigError
from erniekit.hub import REVISION, qualified

_STRICT = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)
_BY_METHOD = "The default [depends on the method](defaults.md#rate-schedule-and-rank)."
_REWARD_SCALING = one_of("group", "batch", "none", true="group", false="none")
_CORRECTIONS = ("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def _choices(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names[:-1]) + f" or `{names[-1]}`"


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class DataArguments(Section):
    """Which data is read, and how it is tokenised and packed."""

    train_dataset_path: valid.Paths = setting(
        (),
        "Files, folders, globs, `hf:NAME` or [other sources](data.md#sources), as a list or "
        "separated by commas.",
    )
    train_dataset_prob: valid.Weights = setting(
        (), "A weight for each source; 0 drops it. Without weights, an epoch has every row once."
    )
    train_dataset_type: valid.RowFormats = setting(
        (),
        "Forces a row format, for all sources or for each: "
        f"{_choices('auto', *registry.ROW_FORMATS)}. `chatml` means `messages`.",
    )
    eval_dataset_path: valid.Paths = setting(
        (), "Evaluation sources, written like `train_dataset_path`."
    )
    eval_dataset_prob: valid.Weights = setting(
        (), "0 drops an evaluation source. Every row of the others counts once."
    )
    eval_dataset_type: valid.RowFormats = setting(
        (), "Forces the evaluation sources' row format, like `train_dataset_type`."
    )
    eval_split: valid.ShareOrCount = setting(
        0.0,
        "The fraction of each training source held out, if there is no evaluation file. From 2 "
        "on, it is a number of rows, which the sources share.",
    )
    max_samples: valid.Count | None = setting(
        None,
        "For a trial run: read only the first N rows of each training and evaluation source.",
        Mark.SAMPLES,
    )
    mix_strategy: Annotated[
        str, one_of("random", "concat", "interleave_under", "interleave_over")
    ] = setting("random", "Mixing: `random`, `concat`, `interleave_under` or `interleave_over`.")
    columns: valid.Columns = setting(
        (),
        "Your names for known fields, as in `{prompt: Message, completion: Reply}`. A value may be "
        'a pattern, as in `"{Channel}: {Message}"`, or empty to leave that field out.',
        Mark.SAMPLES,
        Mark.PRIVATE,
    )
    encoding: valid.Encoding = setting(
        "utf-8", "The encoding of text files that have no byte-order mark.", Mark.SAMPLES
    )
    reader: valid.Name | None = setting(None, "Your own reader, as `file.py:Class`.", Mark.CODE)
    chat_template: valid.Name | None = setting(
        None,
        "The chat template: a Jinja file, `chatml` for the built-in one, or the name of one of "
        "the model's templates. By default, the model's.",
    )
    chat_template_kwargs: valid.Variables = setting(
        (),
        "Chat template variables, as in `{enable_thinking: false}`. A row's own override them.",
        Mark.SAMPLES,
        Mark.PRIVATE,
    )
    system: str | None = setting(
        None, "The system prompt of rows that have none.", Mark.SAMPLES, Mark.PRIVATE
    )
    tools: valid.Tools = setting(
        (),
        "GRPO: [functions that the model may call](rewards.md#tools), as `file.py:function`, or "
        "from Python as callables. Every prompt gets their schemas.",
        Mark.CODE,
    )
    keep_special_tokens: valid.Words = setting(
        (),
        "Special tokens that the data's text may spell, or `all`. Others are read as plain text.",
        Mark.SAMPLES,
    )
    new_special_tokens: valid.Tokens = setting(
        (),
        "Tokens to add to the vocabulary, as in `<plan>,</plan>`. Their embeddings are trained.",
        Mark.FIXED_ON_RESUME,
    )
    train_turns: Annotated[str, one_of("all", "last")] = setting(
        "all", "Train `all` assistant turns, or the `last` only.", Mark.SAMPLES
    )
    max_seq_len: Annotated[int, Field(ge=2, le=1 << 20)] = setting(
        2048, "The most tokens in a pack (a packed sequence).", Mark.SAMPLES
    )
    too_long: Annotated[str, one_of("trim", "trim_oldest", "drop", "error")] = setting(
        "trim",
        "For a row longer than `max_seq_len`: `trim`, `trim_oldest`, `drop` or `error`.",
        Mark.SAMPLES,
    )
    on_error: Annotated[str, one_of("raise", "skip", "skip_few")] = setting(
        "raise",
        "For faulty rows: `raise` stops the run; `skip` lists them in a file; `skip_few` does so "
        "unless they are most of a source.",
    )
    packing: bool = setting(
        True, "Pack several samples into one sequence, with separate attention."
    )
    share_prefixes: bool = setting(
        True, "Compute a shared prefix once for all its samples in a pack."
    )
    packing_size: Annotated[int, Field(ge=1, le=1024)] | None = setting(
        None,
        "Rows in a pack, as in ERNIEKit. `max_seq_len` then bounds each row, and not the pack.",
    )
    shuffle: bool = setting(True, "Shuffle the training data anew for each epoch.")
    image_root: valid.Name | None = setting(
        None,
        "Where relative image paths start. By default, at their data file's folder.",
        Mark.RUNTIME_ONLY,
    )
    download_images: bool = setting(
        False, "Download images that are URLs, once, into the cache.", Mark.RUNTIME_ONLY
    )
    min_pixels: valid.Pixels | None = setting(
        None, "Smaller images are scaled up to this area. By default, the model's.", Mark.SAMPLES
    )
    max_pixels: valid.Pixels | None = setting(
        None, "Larger images are scaled down to this area. By default, the model's.", Mark.SAMPLES
    )
    cache_dir: valid.Name | None = setting(
        None,
        "The cache of tokenised data. By default `$ERNIEKIT_CACHE`, or `~/.cache/erniekit`.",
        Mark.RUNTIME_ONLY,
    )

    @property
    def has_eval_data(self) -> bool:
        return bool(self.eval_dataset_path or self.eval_split)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class ModelArguments(Section):
    """Which model is fine-tuned, and which of its weights are trained."""

    model_name_or_path: str = setting("", "The base model: a hub name, or a folder.")
    adapter_name_or_path: valid.Name | None = setting(
        None,
        "A LoRA adapter to continue training: a run's folder, an adapter's folder, a checkpoint "
        "or a hub name. It keeps its own layers, ranks and alphas.",
    )
    download_hub: Annotated[str, one_of(*registry.HUBS)] | None = setting(
        None,
        f"The hub to download from: {_choices(*registry.HUBS)}. By default the first.",
        Mark.RUNTIME_ONLY,
    )
    revision: Annotated[str, Field(pattern=f"^{REVISION}$")] | None = setting(
        None, "The branch, tag or commit of a hub name. A folder is used as it is."
    )
    fine_tuning: Annotated[str, one_of("Full", "LoRA")] = setting(
        "LoRA", "`Full` for full fine-tuning, or `LoRA`.", Mark.FIXED_ON_RESUME
    )
    lora_rank: Annotated[int, Field(ge=1, lt=1 << 31)] | None = setting(
        None, f"LoRA's rank. {_BY_METHOD}", Mark.FIXED_ON_RESUME
    )
    lora_target_modules: valid.Layers = setting(
        (),
        "The linear layers that get LoRA adapters, as in `q_proj,v_proj`. By default all but the "
        "LM head. A name that the decoder has matches only there; `*q_proj` matches in the "
        "vision encoder too.",
        Mark.FIXED_ON_RESUME,
    )
    lora_alpha: Annotated[float, Field(allow_inf_nan=False)] = setting(
        -1, "LoRA's alpha. -1 means twice the rank, or 4 with `rslora`.", Mark.FIXED_ON_RESUME
    )
    lora_dropout: valid.Share = setting(0.0, "Dropout on the input of the LoRA adapters.")
    attention_dropout: Annotated[float, Field(ge=0, le=0)] | None = setting(
        None,
        "Attention dropout is not implemented. Set 0, the only accepted value, to train a model "
        "whose `config.json` asks for it, as Granite's does.",
    )
    rslora: bool = setting(
        False, "rsLoRA: scale by alpha / sqrt(rank), not alpha / rank.", Mark.FIXED_ON_RESUME
    )
    lora_plus_scale: valid.Positive = setting(
        1.0, "LoRA+: multiplies the B matrices' learning rate."
    )
    modules_to_save: valid.Modules = setting(
        (),
        "Modules that are fully trained beside the LoRA adapters, as in `embed_tokens,lm_head`. "
        "They are trained even if `freeze_modules` names them.",
        Mark.FIXED_ON_RESUME,
    )
    freeze_modules: valid.Modules = setting(
        (),
        "Modules that are not trained and get no adapters, as in `embed_tokens,layers.0-11`.",
        Mark.FIXED_ON_RESUME,
    )
    trainable_layers: int | None = setting(
        None,
        "Freezes all but the decoder's last N layers and `modules_to_save`. A negative N means "
        "the first layers.",
        Mark.FIXED_ON_RESUME,
    )
    freeze_config: valid.Frozen = setting(
        (),
        f"Freezes the vision encoder, projector or language model: {_choices(*valid.FREEZABLE)}.",
        Mark.FIXED_ON_RESUME,
    )

    @property
    def base(self) -> str:
        """The base model's folder, or its hub name with the hub and revision."""
        return qualified(self.model_name_or_path, self.download_hub, self.revision)

    @property
    def adapter(self) -> str | None:
        """The initial adapter's folder, or its hub name with the hub. None if there is none."""
        name = self.adapter_name_or_path
        return name and qualified(name, self.download_hub, None)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class FinetuningArguments(Section):
    """How and where the training runs."""

    stage: Annotated[str, one_of(*registry.STAGES)] = setting(
        "SFT",
        "`SFT` for conversations, `DPO` for preferences, `KTO` for good and bad answers, `PT` for "
        "plain text, `GRPO` for rewards, `Distill` for a teacher, `RM` for a reward model, `CLS` "
        "for a sequence classifier. `VL-SFT` and `OCR-VL-SFT` are `SFT` for a vision model.",
        Mark.FIXED_ON_RESUME,
    )
    device: valid.Device = setting(
        "auto",
        "The device: `auto`, `cpu`, `gpu`, `xpu`, `gpu:N`, `xpu:N`, or a plug-in type such as "
        "`npu`.",
        Mark.RUNTIME_ONLY,
    )
    output_dir: valid.Name = setting(
        "output", "The folder for metrics, checkpoints and the final model.", Mark.RUNTIME_ONLY
    )
    overwrite_output_dir: bool = setting(
        False,
        "Replace the run in `output_dir`, unless this same command left it unfinished.",
        Mark.RUNTIME_ONLY,
    )
    export_dir: valid.Name | None = setting(
        None, "Where `erniekit export` writes, unless it has `--output`.", Mark.RUNTIME_ONLY
    )
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = setting(
        0, "The seed for the data's order and LoRA's initialisation."
    )
    do_train: bool = setting(True, "With false, `train` only evaluates.")
    do_eval: bool = setting(
        True, "Evaluate before and after training, if there is evaluation data.", Mark.RUNTIME_ONLY
    )

    num_train_epochs: valid.Positive | None = setting(
        None,
        "Epochs to train, up to 1,000,000. May be a fraction. By default it is [chosen from the "
        "data](defaults.md#steps-and-epochs), or 1 where a step is set in packs.",
    )
    max_steps: Annotated[int, Field(ge=-1)] = setting(
        -1, "Optimizer steps. Overrides `num_train_epochs` unless -1. Data repeats as needed."
    )
    samples_per_step: Annotated[int, Field(ge=1, le=1 << 20)] | None = setting(
        None,
        "Examples in one optimizer step, over all ranks, however they are packed. GRPO counts "
        "prompts. If no key sizes a step, it is "
        "[chosen from the data](defaults.md#steps-and-epochs).",
    )
    batch_size: Annotated[int, Field(ge=1, le=1 << 16)] | None = setting(
        None,
        "Micro-batch size, in packs per device; by default 1. Without `samples_per_step`, "
        "setting it sizes a step in packs. Alias: `per_device_train_batch_size`.",
        Mark.STEP_SIZE,
    )
    gradient_accumulation_steps: valid.Packs | None = setting(
        None,
        "Micro-batches per device in a step. By default 1, or what `global_batch_size` needs.",
        Mark.STEP_SIZE,
    )
    global_batch_size: valid.Packs | None = setting(
        None, "Packs in one optimizer step, over all ranks.", Mark.STEP_SIZE
    )

    learning_rate: valid.Amount | None = setting(None, f"AdamW's peak learning rate. {_BY_METHOD}")
    lr_scheduler_type: valid.Scheduler | None = setting(
        None,
        "The schedule: `linear` (the default), `cosine`, `constant` or `constant_with_warmup`.",
    )
    warmup_steps: valid.Whole | None = setting(
        None, "Learning rate warm-up, in steps. If unset, only the default schedule has one."
    )
    warmup_ratio: valid.Share | None = setting(
        None, "The warm-up as a fraction of all steps, if `warmup_steps` is 0 or not set."
    )
    min_lr: valid.Amount = setting(0.0, "The final learning rate of `linear` and `cosine`.")
    layerwise_lr_decay_bound: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "The embeddings' learning rate relative to the head's. Layers between rise evenly."
    )
    weight_decay: valid.Amount = setting(
        0.0, "AdamW's weight decay. Not applied to biases and norms."
    )
    adam_beta1: valid.Share = setting(0.9, "AdamW's decay rate for the first moment.")
    adam_beta2: valid.Share = setting(0.999, "AdamW's decay rate for the second moment.")
    adam_epsilon: valid.Positive = setting(1e-8, "AdamW's epsilon.")
    max_grad_norm: valid.Amount = setting(
        1.0, "Gradient clipping: the largest global norm, or 0 for none."
    )

    loss_type: Annotated[str, one_of(*registry.LOSS_TYPES, *registry.GRPO_LOSS_TYPES)] = setting(
        "sigmoid",
        f"DPO: the preference loss, one of {_choices(*registry.LOSS_TYPES)}. GRPO: "
        f"{_choices(*registry.GRPO_LOSS_TYPES)}, by default the first.",
        Mark.LOSS,
    )
    beta: valid.Amount = setting(
        0.1,
        "DPO and KTO: scales the rewards. For `orpo`, the weight of the odds ratio. GRPO: the "
        "weight of the KL penalty, by default 0. Distill: 0 is the forward KL, 1 (the default) "
        "the reverse KL, and between them is the generalised JSD.",
        Mark.LOSS,
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = setting(
        0.0, "DPO: the fraction of preferences assumed wrong, for `sigmoid` and `simpo`."
    )
    simpo_gamma: valid.Amount = setting(
        0.5, "DPO: the reward margin that `simpo` aims for.", Mark.LOSS
    )
    offset_alpha: valid.Amount = setting(
        0.0, "DPO: `sigmoid` aims for a margin of this times the log of a row's score gap."
    )
    dpop_lambda: valid.Amount = setting(
        50.0, "DPO: `dpop`'s penalty when the chosen answer's logprob drops.", Mark.LOSS
    )
    pref_loss_ratio: valid.Amount = setting(
        1.0, "DPO: the weight of the preference loss.", Mark.LOSS
    )
    desirable_weight: valid.Amount = setting(
        1.0, "KTO: the weight of rows whose label is true.", Mark.LOSS
    )
    undesirable_weight: valid.Amount = setting(
        1.0, "KTO: the weight of rows whose label is false.", Mark.LOSS
    )
    sft_loss_ratio: valid.Amount = setting(
        0.0,
        "DPO and KTO: the weight of an SFT loss on the good answers. For `orpo`, 0 means 1.",
        Mark.LOSS,
    )
    normalize_logps: valid.NullIsFalse = setting(
        False,
        "DPO: rescale both answers' logprobs to their mean length. ERNIEKit's default is true. "
        "`ipo`, `simpo`, `orpo` and `or` always normalise by length.",
        Mark.LOSS,
    )
    center_rewards_coefficient: valid.Amount | None = setting(
        None, "RM: the weight of a term that keeps rewards around 0, such as 0.01.", Mark.LOSS
    )

    num_generations: Annotated[int, Field(ge=1, le=1024)] = setting(
        8, "GRPO: the completions that are sampled for each prompt.", Mark.LOSS
    )
    max_completion_length: Annotated[int, Field(ge=1, le=1 << 20)] = setting(
        512, "GRPO and Distill: the most tokens in a completion.", Mark.LOSS
    )
    temperature: Annotated[float, Field(ge=0, le=100)] = setting(
        1.0, "GRPO and Distill: divides the logits, in sampling and in the loss.", Mark.LOSS
    )
    epsilon: Annotated[float, Field(gt=0, le=1)] = setting(
        0.2, "GRPO: the probability ratio is clipped to this distance from 1.", Mark.LOSS
    )
    epsilon_high: valid.Positive | None = setting(
        None,
        "GRPO: replaces `epsilon` above 1. For `cispo` it is the largest ratio, by default 5.",
        Mark.LOSS,
    )
    scale_rewards: Annotated[str, _REWARD_SCALING] = setting(
        "group",
        "GRPO: divide advantages by the rewards' standard deviation in the `group`, in the step "
        "(`batch`), or by `none`.",
        Mark.LOSS,
    )
    importance_sampling_level: Annotated[str, one_of("token", "sequence")] = setting(
        "token", "GRPO: a ratio for each `token`, or one for each `sequence` (GSPO).", Mark.LOSS
    )
    num_iterations: Annotated[int, Field(ge=1, le=1024)] = setting(
        1, "GRPO: the steps that are taken from one sampling.", Mark.LOSS, Mark.FIXED_ON_RESUME
    )
    mask_truncated_completions: bool = setting(
        False, "GRPO: do not train completions that were cut off. Their rewards count.", Mark.LOSS
    )
    sampling_correction: Annotated[str, one_of(*_CORRECTIONS, false="none")] = setting(
        "none",
        "GRPO: weighs the loss by the trainer's probability over the sampler's: "
        f"{_choices(*_CORRECTIONS)}. A weight above 3 is truncated to 3, or masked.",
        Mark.LOSS,
    )
    teacher_model_name_or_path: valid.Name | None = setting(
        None, "Distill: the teacher, as a hub name, or a model's or run's folder.", Mark.LOSS
    )
    lmbda: Annotated[float, Field(ge=0, le=1)] = setting(
        1.0,
        "Distill: the share of steps on the student's own samples. The others are on the data's "
        "answers.",
        Mark.LOSS,
    )

    reward_funcs: valid.Functions = setting(
        (),
        "GRPO: the [rewards](rewards.md). Each is `file.py:function`, a task metric's name, "
        f"{', '.join(f'`{name}`' for name in registry.REWARDS)}, a reward model, or from Python a "
        "callable. By default, the task metric that fits the rows' answers.",
        Mark.LOSS,
        Mark.CODE,
    )
    reward_weights: valid.Numbers = setting(
        (), "GRPO: a weight for each of `reward_funcs`. By default all are 1.", Mark.LOSS
    )
    reward_timeout: valid.Seconds = setting(
        300.0,
        "GRPO: the seconds after which a call of a reward function stops the run. 0 means never.",
        Mark.LOSS,
        Mark.RUNTIME_ONLY,
    )
    soft_punish_cache: valid.Count | None = setting(
        None,
        "GRPO: `length_penalty` falls from 0 to -1 over this many last tokens of "
        "`max_completion_length`. By default a fifth of them.",
        Mark.LOSS,
    )

    max_tool_calling_iterations: valid.Count | None = setting(
        None,
        "With `tools`: the most turns of a completion whose calls are run. By default only "
        "`max_completion_length` limits them.",
    )
    tool_timeout: valid.Seconds = setting(
        30.0,
        "With `tools`: the seconds after which a call gets an error as its result. 0 means never.",
    )

    moe_aux_loss_lambda: valid.Amount | None = setting(
        None, "MoE: the weight of the load-balancing loss. By default 1e-5, and 0 with LoRA."
    )
    moe_z_loss_lambda: valid.Amount = setting(0.0, "MoE: the weight of the router z-loss.")
    moe_orthogonal_loss_lambda: valid.Amount = setting(
        0.0, "MoE: the weight of the routers' orthogonal loss."
    )
    moe_use_aux_free: bool = setting(
        True, "MoE: with false, ERNIE's routers ignore their correction bias.", Mark.FIXED_ON_RESUME
    )

    logging_steps: valid.Count = setting(
        1, "Steps between lines of `metrics.jsonl`.", Mark.RUNTIME_ONLY
    )
    logging_strategy: valid.Strategy = setting(
        "steps", "Log by `steps`, `epoch` or `no`.", Mark.RUNTIME_ONLY
    )
    report_to: valid.Trackers = setting(
        ("visualdl",),
        f"Trackers besides `metrics.jsonl`: any of {_choices(*registry.TRACKERS, 'none')}.",
        Mark.RUNTIME_ONLY,
    )
    logging_dir: valid.Name | None = setting(
        None,
        "The trackers' folder. By default `output_dir/visualdl`, and so on.",
        Mark.RUNTIME_ONLY,
    )
    disable_tqdm: bool = setting(
        False, "Print a line per logged step instead of a progress bar.", Mark.RUNTIME_ONLY
    )
    eval_steps: valid.Count | None = setting(
        None, "Steps between evaluations during training.", Mark.RUNTIME_ONLY
    )
    evaluation_strategy: valid.Strategy = setting(
        "steps", "Evaluate by `steps`, `epoch` or `no`. Alias: `eval_strategy`.", Mark.RUNTIME_ONLY
    )
    max_evaluate_steps: Annotated[int, Field(ge=-1)] = setting(
        -1, "The most batches per device in an evaluation. -1 means all.", Mark.RUNTIME_ONLY
    )
    eval_metrics: valid.Metrics = setting(
        (),
        "Metrics on the answers that the model generates for the evaluation rows: "
        f"{_choices(*registry.METRICS, 'file.py:function')}. By default they are [chosen from "
        "the references](evaluation.md#the-default-metric). `none` turns that off.",
        Mark.RUNTIME_ONLY,
        Mark.CODE,
    )
    max_new_tokens: valid.Count | None = setting(
        None,
        "The most tokens to generate, for `eval_metrics` and `predict`. By default 512, or twice "
        "the longest reference if the metric is the default one. GRPO and Distill evaluate with "
        "`max_completion_length` unless this is set.",
        Mark.RUNTIME_ONLY,
    )
    json_schema: valid.Name | None = setting(
        None,
        "A file with a JSON schema that the answers of evaluation and `predict` [must "
        "follow](structured-output.md).",
        Mark.RUNTIME_ONLY,
        Mark.PRIVATE,
    )
    regex: valid.Name | None = setting(
        None, "A regular expression that those answers must match.", Mark.RUNTIME_ONLY, Mark.PRIVATE
    )
    choices: valid.Name | tuple[str, ...] | None = setting(
        None,
        "The texts that those answers must be one of. `auto` means the trained classes.",
        Mark.RUNTIME_ONLY,
        Mark.PRIVATE,
    )
    metric_for_best_model: valid.Name | None = setting(
        None,
        "The metric that picks the best checkpoint, which is kept: `loss`, `token_accuracy`, one "
        "of `eval_metrics`, a classifier's `f1`, or a reward of DPO or KTO.",
    )
    greater_is_better: bool | None = setting(
        None, "For `metric_for_best_model`. True by default, except for `loss` and `edit_distance`."
    )
    load_best_model_at_end: bool = setting(
        False, "Make the best checkpoint the final model. The metric is `loss` by default."
    )
    early_stopping_patience: valid.Count | None = setting(
        None, "End the run after this many evaluations in a row that are no better than the best."
    )
    save_steps: valid.Count = setting(
        200,
        "Steps between checkpoints. GRPO and Distill have slower steps, and 25.",
        Mark.RUNTIME_ONLY,
    )
    save_strategy: valid.Strategy = setting(
        "steps", "Save by `steps`, `epoch` or `no`.", Mark.RUNTIME_ONLY
    )
    save_total_limit: valid.Whole = setting(
        2,
        "How many checkpoints are kept, or 0 for all. The newest and the best always are.",
        Mark.RUNTIME_ONLY,
    )

    nproc_per_node: valid.Processes = setting(
        1,
        "Ranks on this node. `auto` is one per visible GPU or other accelerator, and one on CPU.",
        Mark.RUNTIME_ONLY,
    )
    nnodes: valid.Count = setting(
        1, "The number of nodes (machines) in the job.", Mark.RUNTIME_ONLY
    )
    node_rank: valid.Whole = setting(0, "This node's index, from 0.", Mark.RUNTIME_ONLY)
    master: Annotated[str, Field(pattern=r"^[\w.-]+:\d+$")] | None = setting(
        None, "The `host:port` of node 0.", Mark.RUNTIME_ONLY
    )

    recompute: bool = setting(
        False,
        "Gradient checkpointing: recompute each layer in the backward pass, to save memory.",
        Mark.RUNTIME_ONLY,
    )
    image_cache_gb: valid.Amount = setting(
        2.0,
        "Host memory per rank, in GiB, for caching a frozen vision encoder's outputs.",
        Mark.RUNTIME_ONLY,
    )
    compute_type: valid.ComputeType = setting(
        "auto",
        "Precision: `fp32`, `bf16` or `fp16`. `auto` is `bf16` where the device has it, else "
        "`fp32`. On the CPU, `auto` picks `bf16` only to train, and there is no `fp16`. `wint8` "
        "and `nf4` (QLoRA) quantise frozen linear layers to 8 or 4 bits, and compute as `auto`.",
        Mark.ACCELERATOR,
    )
    fp16_opt_level: Annotated[str, one_of("O1", "O2")] = setting(
        "O2", "Accelerators: AMP level. `O2` holds weights in half precision; `O1` does not."
    )
    amp_master_grad: bool = setting(
        False, "Accelerators: accumulate gradients in float32.", Mark.ACCELERATOR
    )
    amp_custom_white_list: valid.Words = setting(
        (), "Accelerators: more ops to autocast to half precision.", Mark.ACCELERATOR
    )
    amp_custom_black_list: valid.Words = setting(
        (), "Accelerators: more ops to keep in float32.", Mark.ACCELERATOR
    )
    scale_loss: valid.Positive = setting(
        32768.0, "Accelerators: the initial loss scale for `fp16`.", Mark.ACCELERATOR
    )
    reference_ops: valid.Operations = setting(
        (),
        f"Accelerators: operations that skip their fused kernel, of {_choices(*valid.OPERATIONS)}.",
        Mark.RUNTIME_ONLY,
        Mark.ACCELERATOR,
    )
    sharding: Annotated[str, one_of("none", "stage1", "stage2", "stage3", false="none")] = setting(
        "none",
        "Accelerators: the ZeRO stage across GPUs. `stage1` shards the optimizer state, "
        "`stage2` the gradients too, and `stage3` the weights too, as FSDP does.",
        Mark.RUNTIME_ONLY,
        Mark.ACCELERATOR,
    )
    sharding_parallel_degree: Annotated[int, Field(ge=-1)] = setting(
        -1,
        "Accelerators: ranks in a ZeRO sharding group. -1 means all, and 1 turns sharding off.",
        Mark.RUNTIME_ONLY,
    )
    tensor_parallel_degree: valid.Degree = setting(
        1,
        "Accelerators: ranks that divide each layer's heads, MLP and experts, and the vocabulary. "
        "They read the same batch.",
        Mark.RUNTIME_ONLY,
    )
    expert_parallel_degree: valid.Degree = setting(
        1,
        "Accelerators: data-parallel ranks that divide each MoE layer's experts, and send tokens "
        "to each other.",
        Mark.RUNTIME_ONLY,
    )
    overlap_communication: bool = setting(
        False,
        "Accelerators: under `sharding`, communicate while layers compute. On GPUs, also pin the "
        "memory of `offload_optim`. No real device has run this.",
        Mark.RUNTIME_ONLY,
        Mark.ACCELERATOR,
    )
    offload_optim: bool = setting(
        False,
        "Accelerators: offload the optimizer state to host memory.",
        Mark.RUNTIME_ONLY,
        Mark.ACCELERATOR,
    )

    def data_parallel_size(self, ranks: int) -> int:
        """Count the ranks that read different batches. Raises if the degrees do not fit `ranks`."""
        tensor, expert = self.tensor_parallel_degree, self.expert_parallel_degree
        if ranks % (tensor * expert):
            degrees = {"tensor_parallel_degree": tensor, "expert_parallel_degree": expert}
            given = " with ".join(f"{key}={n}" for key, n in degrees.items() if n > 1)
            raise ConfigError(
                f"{given} needs a multiple of {tensor * expert} ranks, and this run has {ranks}. "
                "Set nproc_per_node, and nnodes for several machines, or lower the degree."
            )
        return ranks // tensor

    @property
    def data_stage(self) -> str:
        """The stage whose reader reads the rows. Distilling on the data's answers needs SFT's."""
        return "SFT" if self.stage == "Distill" and self.lmbda < 1 else self.stage

    @property
    def completions_per_prompt(self) -> int:
        """How many completions a step samples for each of its rows. 0 if it trains the data's."""
        if self.stage == "GRPO":
            return self.num_generations
        return int(self.stage == "Distill" and self.lmbda > 0)

    @classmethod
    def dependent_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stage's own defaults."""
        stages = {name.lower(): stage for name, stage in registry.STAGES.items()}
        stage = stages.get(str(given.get("stage")).strip().lower())
        return dict(stage.defaults) if stage else {}


SECTIONS = (DataArguments, ModelArguments, FinetuningArguments)
#: Each setting's key -> its section.
SETTINGS = {field.name: section for section in SECTIONS for field in dataclasses.fields(section)}
