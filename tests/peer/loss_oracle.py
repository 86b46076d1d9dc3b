"""Losses and gradients by TRL's trainers, and by plain formulas where it has none."""

import datasets
import torch
import trl
from oracle import load, main
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
ROLES["completion"] = "assistant"


def gradients(folder, jobs, weights):
    replies = []
    for function, arguments, policy, reference, rows in jobs:
        rows = [
            {k: [{"role": ROLES[k], "content": v}] if k in ROLES else v for k, v in row.items()}
            for row in rows
        ]
        models, tokenizer = (load(policy), load(reference)), AutoTokenizer.from_pretrained(policy)
        loss, figures = globals()[function](folder, *models, tokenizer, rows, **arguments)
        loss.backward()
        own = {name: models[0].get_parameter(name).grad.tolist() for name in weights}
        replies.append({"figures": {"loss": loss.item(), **figures}, "gradients": own})
    return replies


def _trainer(kind, settings, folder, models, tokenizer, rows, arguments):
    """Evaluation keeps the rows' order, and all are one batch."""
    sizes = {f"per_device_{split}_batch_size": len(rows) for split in ("train", "eval")}
    own = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    dataset = datasets.Dataset.from_list(rows)
    trainer = kind(
        *models,
        args=settings(output_dir=folder / "trl", **sizes, **own, **arguments),
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=tokenizer,
    )
    trainer.model.eval()
    return trainer, next(iter(trainer.get_eval_dataloader()))


def dpo(folder, policy, reference, tokenizer, rows, **arguments):
    models = policy, reference
    trainer, batch = _trainer(
        trl.DPOTrainer, trl.DPOConfig, folder, models, tokenizer, rows, arguments
    )
    return trainer.compute_loss(trainer.model, batch), {}


def kto(folder, policy, reference, tokenizer, rows, **arguments):
    models = policy, reference
    trainer, batch = _trainer(
        trl.KTOTrainer, trl.KTOConfig, folder, models, tokenizer, rows, arguments
    )
    loss, logged = trainer.compute_loss(trainer.model, batch), trainer._metrics["eval"]
    names = {
        "reward_kl": "kl",
        "reward_chosen": "rewards/chosen",
        "reward_margin": "rewards/margins",
    }
    return loss, {ours: logged[theirs][0] for ours, theirs in names.items()}


def orpo(folder, policy, reference, tokenizer, rows, **arguments):
    """TRL's SFT term also trains the prompt. Here it is over the answer, as in the paper."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    class OnAnswers(ORPOTrainer):
        def concatenated_forward(self, model, batch):
            means, *others, _ = super().concatenated_forward(model, batch)
            lengths = (batch["chosen_labels"] != -100).sum(1)
            return means, *others, -(means * lengths).sum() / lengths.sum()

    trainer, batch = _trainer(OnAnswers, ORPOConfig, folder, [policy], tokenizer, rows, arguments)
    return trainer.compute_loss(trainer.model, batch), {}


def formula(folder, policy, reference, tokenizer, rows, name):
    def scores(model, row, side):
        render = tokenizer.apply_chat_template
        start = len(render(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(render(row["prompt"] + row[side])["input_ids"])
        every = model(ids[None]).logits[0, start - 1 : -1].log_softmax(1)
        return every.gather(1, ids[start:, None])

    rewards, means = [], []
    for side in ("chosen", "rejected"):
        new, old = ([scores(model, row, side) for row in rows] for model in (policy, reference))
        rewards.append(torch.stack([a.sum() - b.sum().detach() for a, b in zip(new, old)]))
        means.append(torch.stack([own.mean() for own in new]))
    (good, bad), beta = rewards, 0.1
    margin, odds = beta * (good - bad), [mean.exp() / (1 - mean.exp()) for mean in means]
    gaps = torch.tensor([row["score_chosen"] - row["score_rejected"] for row in rows])
    levels = [own.mean().clamp(min=0) for own in rewards]
    losses = {
        "smoothed": -0.8 * logsigmoid(margin) - 0.2 * logsigmoid(-margin),
        "simpo": -logsigmoid(2 * (means[0] - means[1]) - 0.5),
        "odds_ratio": -logsigmoid((odds[0] / odds[1]).log()),
        "dpop": -logsigmoid(margin) + 3 * (-good).clamp(min=0),
        "offset": -logsigmoid(margin - 0.5 * gaps.log()),
        "kto_pair": 1 - (beta * torch.cat([good - levels[1], levels[0] - bad])).sigmoid(),
    }
    return losses[name].mean(), {}


if __name__ == "__main__":
    main(globals())
