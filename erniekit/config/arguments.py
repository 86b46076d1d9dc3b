"""Every setting, with its default and meaning. docs/settings.md is generated from this file."""

from typing import Annotated

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from erniekit import registry
from erniekit.config.validators import (
    FREEZABLE,
    OPERATIONS,
    QUANTISED,
    Amount,
    Columns,
    Count,
    Device,
    Encoding,
    Frozen,
    Layers,
    Mark,
    Metrics,
    Modules,
    Name,
    Operations,
    Packs,
    Paths,
    Pixels,
    Positive,
    Processes,
    RowFormats,
    Scheduler,
    Section,
    Share,
    Strategy,
    Tokens,
    Trackers,
    Variables,
    Weights,
    Whole,
    Words,
    one_of,
    setting,
)
from erniekit.hub import REVISION, qualified

_STRICT = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)
_BY_METHOD = "The default [depends on the method](defaults.md#rate-schedule-and-rank)."


def _choices(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names[:-1]) + f" or `{names[-1]}`"


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class DataArguments(Section):
    """What is read, and how it becomes packs."""

    train_dataset_path: Paths = setting(
        (),
        "Files, folders, globs, `file.xlsx#Sheet` or `hf:NAME`, as a list or separated by commas. "
        "Each is one source.",
    )
    train_dataset_prob: Weights = setting(
        (), "A weight for each source; 0 drops it. Without weights, an epoch has every row once."
    )
    train_dataset_type: RowFormats = setting(
        (),
        "Forces a row format, for all sources or for each: "
        f"{_choices('auto', *registry.ROW_FORMATS)}. `chatml` means `messages`.",
    )
    eval_dataset_path: Paths = setting((), "Evaluation sources.")
    eval_dataset_prob: Weights = setting(
        (), "0 drops an evaluation source. Every row of the others counts once."
    )
    eval_dataset_type: RowFormats = setting((), "As `train_dataset_type`.")
    eval_split: Share = setting(
        0.0, "The share of each training source to hold out, where there is no evaluation file."
    )
    max_samples: Count | None = setting(
        None,
        "For a trial: read only this many leading rows of each source, also of evaluation.",
        Mark.SAMPLES,
    )
    mix_strategy: Annotated[
        str, one_of("random", "concat", "interleave_under", "interleave_over")
    ] = setting("random", "`random`, `concat`, `interleave_under` or `interleave_over`.")
    columns: Columns = setting(
        (),
        "Your names for known fields, as in `{prompt: Message, completion: Reply}`. A value may be "
        'a pattern, as in `"{Channel}: {Message}"`, or empty to leave that field out.',
        Mark.SAMPLES,
        Mark.PRIVATE,
    )
    encoding: Encoding = setting(
        "utf-8", "The encoding of text files that have no byte-order mark.", Mark.SAMPLES
    )
    reader: Name | None = setting(None, "Your own reader, as `file.py:Class`.", Mark.CODE)
    chat_template: Name | None = setting(
        None,
        "A Jinja file, `chatml` for the built-in one, or the name of one of the model's. "
        "By default, the model's own.",
    )
    chat_template_kwargs: Variables = setting(
        (),
        "Variables for the template, as in `{enable_thinking: false}`. A row's own win.",
        Mark.SAMPLES,
        Mark.PRIVATE,
    )
    system: str | None = setting(
        None, "The system prompt of rows that have none.", Mark.SAMPLES, Mark.PRIVATE
    )
    keep_special_tokens: Words = setting(
        (),
        "Special tokens that the data's text may write, or `all`. Others are text.",
        Mark.SAMPLES,
    )
    new_special_tokens: Tokens = setting(
        (),
        "Tokens to add to the vocabulary, as in `<plan>,</plan>`. Their rows are trained.",
        Mark.FIXED,
    )
    train_turns: Annotated[str, one_of("all", "last")] = setting(
        "all", "Train `all` assistant turns, or the `last` only.", Mark.SAMPLES
    )
    max_seq_len: Annotated[int, Field(ge=2, le=1 << 20)] = setting(
        2048, "Tokens in a pack.", Mark.SAMPLES
    )
    too_long: Annotated[str, one_of("trim", "trim_oldest", "drop", "error")] = setting(
        "trim",
        "For a row beyond `max_seq_len`: `trim`, `trim_oldest`, `drop` or `error`.",
        Mark.SAMPLES,
    )
    on_error: Annotated[str, one_of("raise", "skip")] = setting(
        "raise", "For faulty rows: `raise` stops the run; `skip` lists them in a file and goes on."
    )
    packing: bool = setting(True, "Put several samples in a pack. They never see each other.")
    share_prefixes: bool = setting(True, "Compute a prefix once for all its samples in a pack.")
    packing_size: Annotated[int, Field(ge=1, le=1024)] | None = setting(
        None,
        "Rows in a pack, as in ERNIEKit. `max_seq_len` then bounds each row, and not the pack.",
    )
    shuffle: bool = setting(True, "Draw a new order for each epoch.")
    image_root: Name | None = setting(
        None,
        "Where images' relative paths start. By default, at their data file's folder.",
        Mark.CIRCUMSTANCE,
    )
    download_images: bool = setting(
        False, "Fetch images that are web addresses, once, into the cache.", Mark.CIRCUMSTANCE
    )
    min_pixels: Pixels | None = setting(
        None, "Smaller images are scaled up to this area. By default, the model's.", Mark.SAMPLES
    )
    max_pixels: Pixels | None = setting(
        None, "Larger images are scaled down to this area. By default, the model's.", Mark.SAMPLES
    )
    cache_dir: Name | None = setting(
        None,
        "Where indices live. By default `$ERNIEKIT_CACHE`, or `~/.cache/erniekit`.",
        Mark.CIRCUMSTANCE,
    )

    @property
    def has_eval_data(self) -> bool:
        return bool(self.eval_dataset_path or self.eval_split)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class ModelArguments(Section):
    """Which model is tuned, and which of its weights."""

    model_name_or_path: str = setting("", "A hub name, or a folder.")
    adapter_name_or_path: Name | None = setting(
        None,
        "An adapter to go on from: a run's folder, an adapter's, a checkpoint or a hub name. It "
        "keeps its own layers, ranks and alphas.",
    )
    download_hub: Annotated[str, one_of(*registry.HUBS)] | None = setting(
        None,
        f"Where a hub name is fetched from: {_choices(*registry.HUBS)}. By default the first.",
        Mark.CIRCUMSTANCE,
    )
    revision: Annotated[str, Field(pattern=f"^{REVISION}$")] | None = setting(
        None, "The branch, tag or commit of a hub name. A folder is used as it is."
    )
    fine_tuning: Annotated[str, one_of("Full", "LoRA")] = setting(
        "LoRA", "`Full` or `LoRA`.", Mark.FIXED
    )
    lora_rank: Annotated[int, Field(ge=1, lt=1 << 31)] | None = setting(
        None, f"The rank of the adapters. {_BY_METHOD}", Mark.FIXED
    )
    lora_target_modules: Layers = setting(
        (),
        "The linear layers that get adapters, as in `q_proj,v_proj`. By default all but the head. "
        "A name that the decoder has means only the decoder's, and `*q_proj` the vision "
        "encoder's too.",
        Mark.FIXED,
    )
    lora_alpha: Annotated[float, Field(allow_inf_nan=False)] = setting(
        -1, "LoRA's alpha. -1 means twice the rank, or 4 with `rslora`.", Mark.FIXED
    )
    lora_dropout: Share = setting(0.0, "Dropout on the adapters' input.")
    attention_dropout: Annotated[float, Field(ge=0, le=0)] | None = setting(
        None,
        "Only 0, which trains a model without the dropout that its `config.json` asks for, as "
        "Granite's does. That dropout is not implemented.",
    )
    rslora: bool = setting(
        False, "Divide alpha by the root of the rank instead of the rank.", Mark.FIXED
    )
    lora_plus_scale: Positive = setting(1.0, "LoRA+: multiplies the B matrices' learning rate.")
    modules_to_save: Modules = setting(
        (),
        "Modules that are trained whole beside the adapters, as in `embed_tokens,lm_head`. They "
        "are trained even where `freeze_modules` names them.",
        Mark.FIXED,
    )
    freeze_modules: Modules = setting(
        (),
        "Modules that are not trained and get no adapters, as in `embed_tokens,layers.0-11`.",
        Mark.FIXED,
    )
    freeze_config: Frozen = setting(
        (),
        f"The parts of a vision model that are not trained: any of {_choices(*FREEZABLE)}.",
        Mark.FIXED,
    )

    @property
    def base(self) -> str:
        """The folder, or the hub name with its hub and revision."""
        return qualified(self.model_name_or_path, self.download_hub, self.revision)

    @property
    def adapter(self) -> str | None:
        """The same of the adapter to go on from."""
        name = self.adapter_name_or_path
        return name and qualified(name, self.download_hub, None)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class FinetuningArguments(Section):
    """How and where the training runs."""

    stage: Annotated[str, one_of(*registry.STAGES)] = setting(
        "SFT",
        "`SFT` for conversations, `DPO` for preferences, `KTO` for good and bad answers, `PT` for "
        "plain text. `VL-SFT` and `OCR-VL-SFT` are `SFT` for a vision model.",
        Mark.FIXED,
    )
    device: Device = setting(
        "auto",
        "`auto`, `cpu`, `gpu`, `xpu`, `gpu:N`, `xpu:N`, or a plug-in type such as `npu`.",
        Mark.CIRCUMSTANCE,
    )
    output_dir: Name = setting(
        "output", "Receives metrics, checkpoints and the result.", Mark.CIRCUMSTANCE
    )
    overwrite_output_dir: bool = setting(
        False,
        "Replace the run in `output_dir`, unless this same command left it unfinished.",
        Mark.CIRCUMSTANCE,
    )
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = setting(
        0, "Decides the data's order and the adapters' first values."
    )
    do_train: bool = setting(True, "With false, `train` only evaluates.")
    do_eval: bool = setting(
        True, "Evaluate before and after training, given evaluation data.", Mark.CIRCUMSTANCE
    )

    num_train_epochs: Positive | None = setting(
        None,
        "The run's length, up to 1,000,000. May be a fraction. By default it is "
        "[chosen from the data](defaults.md#steps-and-epochs), or 1 where a step is set in packs.",
    )
    max_steps: Annotated[int, Field(ge=-1)] = setting(
        -1, "Wins over `num_train_epochs` unless it is -1. Data repeats to fill it."
    )
    samples_per_step: Annotated[int, Field(ge=1, le=1 << 20)] | None = setting(
        None,
        "Examples in one step, over all ranks, however they are packed. If no key sizes a step, "
        "it is [chosen from the data](defaults.md#steps-and-epochs).",
    )
    batch_size: Annotated[int, Field(ge=1, le=1 << 16)] | None = setting(
        None,
        "Packs per device at a time, by default 1. Without `samples_per_step`, setting it sizes a "
        "step in packs. Also spelled `per_device_train_batch_size`.",
        Mark.STEP_SIZE,
    )
    gradient_accumulation_steps: Packs | None = setting(
        None,
        "Batches per device in a step. By default 1, or what `global_batch_size` needs.",
        Mark.STEP_SIZE,
    )
    global_batch_size: Packs | None = setting(
        None, "Packs in a step, over all ranks.", Mark.STEP_SIZE
    )

    learning_rate: Amount | None = setting(None, f"AdamW's peak rate. {_BY_METHOD}")
    lr_scheduler_type: Scheduler | None = setting(
        None, f"`linear`, `cosine`, `constant` or `constant_with_warmup`. {_BY_METHOD}"
    )
    warmup_steps: Whole | None = setting(
        None, "Steps over which the rate climbs from 0. Only the default schedule has any unasked."
    )
    warmup_ratio: Share | None = setting(
        None, "The same as a share of the run, if `warmup_steps` is 0 or not set."
    )
    min_lr: Amount = setting(0.0, "The rate at which `linear` and `cosine` end.")
    layerwise_lr_decay_bound: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "The embeddings' rate as a share of the head's. Layers between rise evenly."
    )
    weight_decay: Amount = setting(0.0, "Not applied to biases and norms.")
    adam_beta1: Share = setting(0.9, "AdamW's first decay.")
    adam_beta2: Share = setting(0.999, "AdamW's second decay.")
    adam_epsilon: Positive = setting(1e-8, "AdamW's epsilon.")
    max_grad_norm: Amount = setting(1.0, "Clips the gradient's global norm; 0 turns that off.")

    loss_type: Annotated[str, one_of(*registry.LOSS_TYPES)] = setting(
        "sigmoid", f"DPO: {_choices(*registry.LOSS_TYPES)}.", Mark.LOSS
    )
    beta: Positive = setting(
        0.1, "DPO and KTO: scales the rewards. For `orpo`, the weight of the odds ratio.", Mark.LOSS
    )
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = setting(
        0.0, "DPO: the share of preferences taken to be wrong, for `sigmoid` and `simpo`."
    )
    simpo_gamma: Amount = setting(0.5, "DPO: the reward margin that `simpo` aims for.", Mark.LOSS)
    offset_alpha: Amount = setting(
        0.0, "DPO: `sigmoid` aims for a margin of this times the log of a row's gap in scores."
    )
    dpop_lambda: Amount = setting(
        50.0, "DPO: `dpop`'s penalty on a chosen answer that sinks.", Mark.LOSS
    )
    pref_loss_ratio: Amount = setting(1.0, "DPO: the weight of the preference loss.", Mark.LOSS)
    desirable_weight: Amount = setting(
        1.0, "KTO: the weight of rows whose label is true.", Mark.LOSS
    )
    undesirable_weight: Amount = setting(
        1.0, "KTO: the weight of rows whose label is false.", Mark.LOSS
    )
    sft_loss_ratio: Amount = setting(
        0.0,
        "DPO and KTO: the weight of an SFT loss on the good answers. For `orpo`, 0 means 1.",
        Mark.LOSS,
    )
    normalize_logps: bool | None = setting(
        None,
        "DPO: rescale both answers to their mean length. Off unless set. `ipo`, `simpo`, `orpo` "
        "and `or` always go by the token.",
        Mark.LOSS,
    )

    moe_aux_loss_lambda: Amount | None = setting(
        None,
        "Mixtures of experts: the weight of the balance loss. By default 1e-5, and 0 with LoRA.",
    )
    moe_z_loss_lambda: Amount = setting(0.0, "Mixtures of experts: the weight of the z loss.")
    moe_orthogonal_loss_lambda: Amount = setting(
        0.0, "Mixtures of experts: the weight of the routers' orthogonal loss."
    )
    moe_use_aux_free: bool = setting(
        True, "With false, ERNIE's routers choose without their correction bias.", Mark.FIXED
    )

    logging_steps: Count = setting(1, "Steps between lines of `metrics.jsonl`.", Mark.CIRCUMSTANCE)
    logging_strategy: Strategy = setting("steps", "`steps`, `epoch` or `no`.", Mark.CIRCUMSTANCE)
    report_to: Trackers = setting(
        ("visualdl",),
        f"Where curves go besides `metrics.jsonl`: any of {_choices(*registry.TRACKERS, 'none')}.",
        Mark.CIRCUMSTANCE,
    )
    logging_dir: Name | None = setting(
        None, "For their files. By default `output_dir/visualdl`, and so on.", Mark.CIRCUMSTANCE
    )
    disable_tqdm: bool = setting(
        False, "Print a line per logged step instead of a bar.", Mark.CIRCUMSTANCE
    )
    eval_steps: Count | None = setting(
        None, "Steps between evaluations during training.", Mark.CIRCUMSTANCE
    )
    evaluation_strategy: Strategy = setting(
        "steps", "`steps`, `epoch` or `no`. Also spelled `eval_strategy`.", Mark.CIRCUMSTANCE
    )
    max_evaluate_steps: Annotated[int, Field(ge=-1)] = setting(
        -1, "Batches per device at most in an evaluation. -1 means all.", Mark.CIRCUMSTANCE
    )
    eval_metrics: Metrics = setting(
        (),
        "Scores of the model's own answers to the evaluation rows: "
        f"{_choices(*registry.METRICS, 'file.py:function')}. By default they are "
        "[chosen from the references](evaluation.md#the-default-metric). `none` turns that off.",
        Mark.CIRCUMSTANCE,
        Mark.CODE,
    )
    max_new_tokens: Count | None = setting(
        None,
        "The longest answer, for `eval_metrics` and `predict`. By default 512, or twice the "
        "longest reference for a metric that is chosen.",
        Mark.CIRCUMSTANCE,
    )
    metric_for_best_model: Name | None = setting(
        None,
        "`loss`, `token_accuracy`, one of `eval_metrics`, or a reward of DPO or KTO. The best "
        "step's checkpoint is kept.",
    )
    greater_is_better: bool | None = setting(
        None, "For that metric. By default true, and false for `loss` and `edit_distance`."
    )
    load_best_model_at_end: bool = setting(
        False, "The result has the best step's weights. The metric is `loss` unless one is named."
    )
    early_stopping_patience: Count | None = setting(
        None, "End the run after this many evaluations in a row that are no better than the best."
    )
    save_steps: Count = setting(200, "Steps between checkpoints.", Mark.CIRCUMSTANCE)
    save_strategy: Strategy = setting("steps", "`steps`, `epoch` or `no`.", Mark.CIRCUMSTANCE)
    save_total_limit: Count = setting(
        2, "How many checkpoints are kept. The newest and the best always are.", Mark.CIRCUMSTANCE
    )

    nproc_per_node: Processes = setting(
        1,
        "Ranks on this node. `auto` is one per visible accelerator, and one on CPU.",
        Mark.CIRCUMSTANCE,
    )
    nnodes: Count = setting(1, "Machines in the job.", Mark.CIRCUMSTANCE)
    node_rank: Whole = setting(0, "This machine's number, from 0.", Mark.CIRCUMSTANCE)
    master: Annotated[str, Field(pattern=r"^[\w.-]+:\d+$")] | None = setting(
        None, "`host:port` of node 0.", Mark.CIRCUMSTANCE
    )

    recompute: bool = setting(
        False, "Recompute each layer in the backward pass, to save memory.", Mark.CIRCUMSTANCE
    )
    image_cache_gb: Amount = setting(
        2.0,
        "Host memory of each rank, in GiB, for a frozen tower's outputs that are needed again.",
        Mark.CIRCUMSTANCE,
    )
    compute_type: Annotated[
        str,
        one_of(
            "auto",
            "fp32",
            "bf16",
            "fp16",
            *QUANTISED,
            float32="fp32",
            bfloat16="bf16",
            float16="fp16",
        ),
    ] = setting(
        "auto",
        "`fp32`, `bf16` or `fp16`. `auto` is `bf16` where the device has it, else `fp32`. "
        "On the CPU, `auto` picks `bf16` only to train, and there is no `fp16`. `wint8` and `nf4` "
        "compute as `auto`, and hold the frozen projections in 8 or 4 bits.",
        Mark.ACCELERATOR,
    )
    fp16_opt_level: Annotated[str, one_of("O1", "O2")] = setting(
        "O2", "Accelerators: `O2` holds the weights in half precision too; `O1` does not."
    )
    amp_master_grad: bool = setting(
        False, "Accelerators: accumulate gradients in float32.", Mark.ACCELERATOR
    )
    amp_custom_white_list: Words = setting(
        (), "Accelerators: more half-precision ops.", Mark.ACCELERATOR
    )
    amp_custom_black_list: Words = setting((), "Accelerators: more float32 ops.", Mark.ACCELERATOR)
    scale_loss: Positive = setting(
        32768.0, "Accelerators: the first loss scale for `fp16`.", Mark.ACCELERATOR
    )
    reference_ops: Operations = setting(
        (),
        f"Accelerators: operations that do without their fused kernel, of {_choices(*OPERATIONS)}.",
        Mark.CIRCUMSTANCE,
        Mark.ACCELERATOR,
    )
    sharding: Annotated[str, one_of("none", "stage1", "stage2", "stage3", false="none")] = setting(
        "none",
        "Accelerators: `stage1` shards the optimizer; `stage2` the gradients too, and "
        "`stage3` the weights too.",
        Mark.CIRCUMSTANCE,
        Mark.ACCELERATOR,
    )
    sharding_parallel_degree: Annotated[int, Field(ge=-1)] = setting(
        -1,
        "Accelerators: ranks in a sharding group. -1 means all, and 1 turns sharding off.",
        Mark.CIRCUMSTANCE,
    )
    offload_optim: bool = setting(
        False,
        "Accelerators: keep the optimizer's state in host memory.",
        Mark.CIRCUMSTANCE,
        Mark.ACCELERATOR,
    )


SECTIONS = (DataArguments, ModelArguments, FinetuningArguments)
