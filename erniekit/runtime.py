"""Where and in what precision a model computes, resolved once from the settings."""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Iterator
from typing import Any

from erniekit import distributed
from erniekit.config import FinetuningArguments
from erniekit.config.section import Mark, marked
from erniekit.device import freed_memory_kept, import_paddle, select_device
from erniekit.errors import ConfigError

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ON_THE_CPU: dict[str, Any] = marked(Mark.ACCELERATOR, FinetuningArguments) | {
    "compute_type": "fp32"
}


@contextlib.contextmanager
def on_device(name: str) -> Iterator[None]:
    """Select the device, join the other ranks if there are any, and give memory back afterwards."""
    if distributed.world_size() > 1 and ":" in name:
        raise ConfigError(
            f"device: {name} would put every rank on one card. Write {name.partition(':')[0]}, "
            "and choose the cards with CUDA_VISIBLE_DEVICES or XPU_VISIBLE_DEVICES."
        )
    select_device(name)
    on_cpu = import_paddle().get_device() == "cpu"
    if on_cpu and distributed.world_size() > 1:
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    with freed_memory_kept() if on_cpu else contextlib.nullcontext(), distributed.joined():
        try:
            yield
        finally:
            gc.collect()  # A trainer and its model are a cycle.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime:
    #: Paddle's name of the current device.
    device: str
    #: Of products.
    compute_dtype: str = "float32"
    amp_level: str = "O2"
    white_list: tuple[str, ...] = ()
    black_list: tuple[str, ...] = ()
    master_grad: bool = False
    loss_scale: float = 1.0
    recompute: bool = False
    sharding: str = "none"
    #: Ranks in a sharding group, or -1 for all.
    sharding_degree: int = -1
    offload: bool = False
    #: Keys that were set, and do not apply on this device.
    idle_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: FinetuningArguments, device: str) -> "Runtime":
        if run.compute_type == "auto":
            has_bf16 = device.startswith("gpu") and import_paddle().amp.is_bfloat16_supported()
            run = dataclasses.replace(run, compute_type="bf16" if has_bf16 else "fp32")
        idle: tuple[str, ...] = ()
        if device == "cpu":
            idle = tuple(key for key, value in _ON_THE_CPU.items() if getattr(run, key) != value)
            run = dataclasses.replace(run, **_ON_THE_CPU)
        # Paddle would only warn, and then compute without mixed precision.
        if run.compute_type == "bf16" and _lacks_bfloat16(device):
            raise ConfigError(f"compute_type: {device} has no bfloat16. Use fp16 or fp32.")
        return cls(
            device=device,
            compute_dtype=_DTYPES[run.compute_type],
            amp_level=run.fp16_opt_level,
            white_list=run.amp_custom_white_list,
            black_list=run.amp_custom_black_list,
            master_grad=run.amp_master_grad and run.fp16_opt_level == "O2",
            loss_scale=run.scale_loss,
            recompute=run.recompute,
            sharding=run.sharding,
            sharding_degree=-1 if run.sharding == "none" else run.sharding_parallel_degree,
            offload=run.offload_optim,
            idle_keys=idle,
        )

    @property
    def weight_dtype(self) -> str:
        return self.compute_dtype if self.amp_level == "O2" else "float32"

    def autocast(self) -> Any:
        """Mixed precision for training and evaluation alike, with PaddleNLP's exceptions."""
        if self.compute_dtype == "float32":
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

    def check_trainable(self, ranks: int) -> None:
        """Refuse what PaddleNLP's Trainer would ignore, get wrong or crash on."""
        degree = self.sharding_group(ranks)
        sharding = self.sharding if degree > 1 else "none"
        if ranks % degree:
            raise ConfigError(f"sharding_parallel_degree: {degree} does not divide {ranks} ranks.")
        if sharding == "stage2" and self.offload:
            raise ConfigError("offload_optim does nothing with stage2. Remove it, or use stage1.")
        if sharding == "stage2" and self.master_grad and degree < ranks:
            raise ConfigError(
                "amp_master_grad with stage2 needs one sharding group. "
                "Set sharding_parallel_degree to -1, or use stage1."
            )
        if sharding == "none" and self.master_grad and self.compute_dtype == "float16":
            raise ConfigError(
                "amp_master_grad with fp16 needs sharding over several ranks: without it, "
                "gradients are neither unscaled nor checked for overflow. Set it to false, or "
                "use bf16."
            )


def _lacks_bfloat16(device: str) -> bool:
    paddle = import_paddle()
    if device.startswith("xpu") and paddle.is_compiled_with_xpu():
        # What Paddle's autocast asks. XPU2 has some bfloat16 kernels, but not enough for it.
        from paddle.amp.auto_cast import _is_xpu_bfloat16_supported

        return not _is_xpu_bfloat16_supported()
    return device.startswith("gpu") and not paddle.amp.is_bfloat16_supported()
