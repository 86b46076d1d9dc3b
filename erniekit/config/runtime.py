"""Where and in what precision a model computes, resolved once from the settings."""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Iterator
from typing import Any

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.config.validators import QUANTISED, Mark, marked
from erniekit.device import import_paddle, take_device
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError
from erniekit.utils.cpu import AVX512_BF16, freed_memory_kept, has_instructions

#: Stage 2 sends this many values of small gradients together, and large ones alone.
STAGE_2_BUCKET = 1 << 23
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CAST_BF16 = ("gpu", "xpu", "npu", "intel_hpu", "iluvatar_gpu", "metax_gpu")
_ON_THE_CPU: dict[str, Any] = marked(Mark.ACCELERATOR, FinetuningArguments)


@contextlib.contextmanager
def on_device(name: str, dims: ParallelDims) -> Iterator[None]:
    """Select the device, join the other ranks if there are any, and give memory back afterwards."""
    if dims.world_size > 1 and ":" in name:
        raise ConfigError(
            f"device: {name} would put every rank on one card. Write {name.partition(':')[0]}, "
            "and choose the cards with CUDA_VISIBLE_DEVICES or XPU_VISIBLE_DEVICES."
        )
    on_cpu = take_device(name) == "cpu"
    if on_cpu and dims.world_size > 1:
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    with (
        freed_memory_kept(for_long=True) if on_cpu else contextlib.nullcontext(),
        distributed.joined(dims),
    ):
        try:
            yield
        finally:
            gc.collect()  # A trainer and its model are a cycle.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime:
    #: Paddle's name of the current device.
    device: str
    dims: ParallelDims = dataclasses.field(default_factory=ParallelDims)
    #: Of products.
    compute_dtype: str = "float32"
    #: `wint8` or `nf4`, where frozen projections are held so.
    quantisation: str | None = None
    amp_level: str = "O2"
    white_list: tuple[str, ...] = ()
    black_list: tuple[str, ...] = ()
    master_grad: bool = False
    loss_scale: float = 1.0
    recompute: bool = False
    reference_ops: tuple[str, ...] = ()
    sharding: str = "none"
    #: Ranks in a sharding group, or -1 for all.
    sharding_degree: int = -1
    offload: bool = False
    corrects_routing: bool = True
    #: Keys that were set, and do not apply on this device.
    idle_keys: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        run: FinetuningArguments,
        device: str,
        dims: ParallelDims,
        *,
        trains: bool = False,
        has_bf16: bool | None = None,
    ) -> "Runtime":
        """Without `has_bf16`, the current device is asked."""
        quantisation = run.compute_type if run.compute_type in QUANTISED else None
        if quantisation:
            run = dataclasses.replace(run, compute_type="auto")
        if has_bf16 is None:
            has_bf16 = run.compute_type in ("auto", "bf16") and has_bfloat16(device)
        if run.compute_type == "auto":
            is_halved = has_bf16 and (trains or device != "cpu")
            run = dataclasses.replace(run, compute_type="bf16" if is_halved else "fp32")
        idle: tuple[str, ...] = ()
        if device == "cpu":
            is_halved = has_bf16 and run.compute_type == "bf16"
            own: dict[str, Any] = _ON_THE_CPU | {"compute_type": "bf16" if is_halved else "fp32"}
            idle = tuple(key for key, value in own.items() if getattr(run, key) != value)
            run = dataclasses.replace(run, **own)
        # Paddle would only warn, and then compute without mixed precision.
        if run.compute_type == "bf16" and not has_bf16 and device.startswith(("gpu", "xpu")):
            raise ConfigError(f"compute_type: {device} has no bfloat16. Use fp16 or fp32.")
        runtime = cls(
            device=device,
            dims=dims,
            compute_dtype=_DTYPES[run.compute_type],
            quantisation=quantisation,
            amp_level=run.fp16_opt_level,
            white_list=run.amp_custom_white_list,
            black_list=run.amp_custom_black_list,
            master_grad=run.amp_master_grad
            and run.fp16_opt_level == "O2"
            and run.compute_type != "fp32",
            loss_scale=run.scale_loss,
            recompute=run.recompute,
            reference_ops=run.reference_ops,
            sharding=run.sharding,
            sharding_degree=-1 if run.sharding == "none" else run.sharding_parallel_degree,
            offload=run.offload_optim,
            corrects_routing=run.moe_use_aux_free,
            idle_keys=idle,
        )
        if run.compute_type == "bf16" and runtime.uses_autocast and runtime.kind not in _CAST_BF16:
            raise ConfigError(
                f"Paddle's autocast has no bfloat16 for {runtime.kind}. Use fp16_opt_level: O2 "
                "without amp_custom lists, or another compute_type."
            )
        return runtime

    @property
    def weight_dtype(self) -> str:
        """The CPU rounds only the operands of its products."""
        return self.compute_dtype if self.amp_level == "O2" and self.device != "cpu" else "float32"

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def uses_autocast(self) -> bool:
        """With its weights in half precision, a model casts by itself where it needs float32."""
        is_plain = self.amp_level == "O2" and not (self.white_list or self.black_list)
        return self.compute_dtype != "float32" and self.device != "cpu" and not is_plain

    def autocast(self) -> Any:
        """For training and evaluation alike, with ERNIEKit's exceptions."""
        if not self.uses_autocast:
            return contextlib.nullcontext()
        lookups = ("lookup_table", "lookup_table_v2") if self.amp_level == "O2" else ()
        return import_paddle().amp.auto_cast(
            custom_white_list={*lookups, *self.white_list},
            custom_black_list={"reduce_sum", "c_softmax_with_cross_entropy", *self.black_list},
            level=self.amp_level,
            dtype=self.compute_dtype,
        )

    def sharding_group(self, ranks: int) -> int:
        """How many ranks divide the optimizer between them. 1 means that nothing is sharded."""
        if self.sharding == "none" or ranks == 1:
            return 1
        return ranks if self.sharding_degree == -1 else self.sharding_degree

    def stage(self, ranks: int) -> int:
        """Of the sharding that takes effect, or 0."""
        return int(self.sharding[-1]) if self.sharding_group(ranks) > 1 else 0

    def check_trainable(self, ranks: int, *, is_lora: bool) -> None:
        if self.quantisation and not is_lora:
            raise ConfigError(
                f"compute_type: {self.quantisation} is for frozen weights. Set fine_tuning: LoRA, "
                "or another compute_type."
            )
        if self.quantisation and self.stage(ranks) == 3:
            raise ConfigError(
                f"sharding: stage3 cannot divide weights in {self.quantisation}. Use stage2, or "
                "another compute_type."
            )
        if ranks % (degree := self.sharding_group(ranks)):
            raise ConfigError(f"sharding_parallel_degree: {degree} does not divide {ranks} ranks.")
        if self.kind == "xpu" and os.getenv("xpu_adamw_moment_dtype") == "fp16":  # noqa: SIM112
            raise ConfigError(
                "xpu_adamw_moment_dtype=fp16 gives AdamW's moments scales that a checkpoint would "
                "lose. Unset the variable. offload_optim and sharding save more memory."
            )


def has_bfloat16(device: str) -> bool:
    """`device` is the current one. Paddle says yes from compute capability 8, and from XPU3."""
    paddle = import_paddle()
    if device == "cpu":
        return has_instructions(AVX512_BF16)
    return bool(paddle.amp.is_bfloat16_supported())
