"""The inputs of the goldens for the losses' gradients."""

from peer import cases
from support.rows import random_judged

FOLDER = cases.GOLDENS / "losses"
PAIRS = [
    pair | {"score_chosen": 5 + number % 4, "score_rejected": 4.5}
    for number, pair in enumerate(cases.PAIRS)
]
JUDGED = random_judged(12)
#: The gradients that are kept: from both ends of the model.
WEIGHTS = ("model.layers.0.self_attn.k_proj.weight", "model.norm.weight")
#: Our settings -> a function of loss_oracle.py, and its arguments.
VARIANTS = {
    "beta=0.3": ("dpo", {"beta": 0.3}),
    "label_smoothing=0.2": ("formula", {"name": "smoothed"}),
    "loss_type=ipo": ("dpo", {"loss_type": ["ipo"]}),
    "loss_type=simpo beta=2": ("formula", {"name": "simpo"}),
    "loss_type=hinge": ("dpo", {"loss_type": ["hinge"]}),
    "loss_type=sppo_hard": ("dpo", {"loss_type": ["sppo_hard"]}),
    "loss_type=nca_pair": ("dpo", {"loss_type": ["nca_pair"]}),
    "pref_loss_ratio=2 sft_loss_ratio=0.5": (
        "dpo",
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [2, 0.5]},
    ),
    "loss_type=orpo beta=0.7": ("orpo", {"beta": 0.7}),
    "loss_type=or": ("formula", {"name": "odds_ratio"}),
    "loss_type=dpop dpop_lambda=3": ("formula", {"name": "dpop"}),
    "loss_type=kto_pair": ("formula", {"name": "kto_pair"}),
    "offset_alpha=0.5": ("formula", {"name": "offset"}),
    "stage=KTO": ("kto", {}),
    "stage=KTO beta=0.3 undesirable_weight=2 desirable_weight=0.5": (
        "kto",
        {"beta": 0.3, "undesirable_weight": 2, "desirable_weight": 0.5},
    ),
}
#: These go by means that are cut off at 0, so the two models also change places.
BOTH_WAYS = ("loss_type=kto_pair", "stage=KTO")
CASES = [*((name, False) for name in VARIANTS), *((name, True) for name in BOTH_WAYS)]


def key_of(settings, is_swapped):
    return settings + " swapped" * is_swapped


def write_models(folder, is_swapped):
    """The policy, and the reference."""
    models = [folder / "policy", folder / "reference"]
    cases.write_policy_and_reference(*models)
    return models[:: -1 if is_swapped else 1]
