"""The sharding for a runtime."""

from erniekit.training.sharding.stage1 import Stage1
from erniekit.training.sharding.stage2 import Stage2
from erniekit.training.sharding.stage3 import Stage3
from erniekit.training.sharding.unsharded import Unsharded

#: By `Runtime.stage`.
SHARDINGS: tuple[type[Unsharded], ...] = (Unsharded, Stage1, Stage2, Stage3)
