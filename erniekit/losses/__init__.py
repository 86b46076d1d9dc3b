"""The training losses: cross-entropy, DPO and its variants, KTO, and the MoE auxiliary losses."""
