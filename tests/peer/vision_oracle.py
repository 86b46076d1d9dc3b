"""What `transformers` and `peft` say of vision models. Runs as oracle.py does."""

from pathlib import Path

import safetensors.torch
import torch
import transformers
from oracle import lengthen_memory, main
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

_IMAGE_PROCESSORS = {
    "qwen3_5": "Qwen2VLImageProcessorPil",
    "qwen3_5_moe": "Qwen2VLImageProcessorPil",
    "idefics3": "Idefics3ImageProcessorPil",
    "smolvlm": "SmolVLMImageProcessorPil",
    "paddleocr_vl": "PaddleOCRVLImageProcessorPil",
    "qwen2_5_vl": "Qwen2VLImageProcessorPil",
    "qwen3_vl": "Qwen2VLImageProcessorPil",
    "qwen3_vl_moe": "Qwen2VLImageProcessorPil",
    "ernie4_5_vl_moe": "Ernie4_5_VLMoeImageProcessorPil",
}


def image_processor(family):
    return getattr(transformers, _IMAGE_PROCESSORS[family])


def load(folder, adapter=None):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
        saved = safetensors.torch.load_file(Path(adapter, "adapter_model.safetensors"))
        assert saved.keys() == peft.get_peft_model_state_dict(model).keys()
    return model.eval()


def inputs_of(folder, config, messages, files, is_prompt=False):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    preprocessor = image_processor(config.model_type).from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)
    images = list(map(Image.open, files))
    if not images:
        return {"input_ids": tokenizer(text, return_tensors="pt")["input_ids"]}
    if hasattr(config, "scale_factor"):
        across = config.vision_config.image_size // config.vision_config.patch_size
        preprocessor = transformers.Idefics3ImageProcessorPil.from_dict(preprocessor.to_dict())
        tokens = (across // config.scale_factor) ** 2
        processor = transformers.Idefics3Processor(preprocessor, tokenizer, image_seq_len=tokens)
        given = processor(text=text, images=[images], return_tensors="pt")
        return {name: given[name] for name in ("input_ids", "pixel_values")}
    # Qwen3-VL's processor needs torchvision, for video.
    given = dict(preprocessor(images=images, return_tensors="pt"))
    first, *rest = text.split("<image>")
    counts = (given["image_grid_thw"].prod(1) // preprocessor.merge_size**2).tolist()
    text = first + "".join("<image>" * count + part for count, part in zip(counts, rest))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    if hasattr(config, "image_start_token_id"):
        own = [config.image_start_token_id, config.image_token_id, config.image_end_token_id]
        given["moe_mm_token_type_ids"] = torch.isin(ids, torch.tensor(own)).int()
    return given | {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int()}


def taught(model, folder, row):
    """The model's inputs for a row, with labels on each answer and its end token."""
    messages, end = row["messages"], AutoTokenizer.from_pretrained(folder).eos_token_id
    given = inputs_of(folder, model.config, messages, row["images"])
    ids = given["input_ids"][0]
    labels = torch.full_like(ids, -100)
    for number in range(1, len(messages), 2):
        shown = sum(p["type"] == "image" for m in messages[:number] for p in m["content"])
        prompt = inputs_of(folder, model.config, messages[:number], row["images"][:shown], True)
        start = prompt["input_ids"].shape[1]
        stop = start + ids[start:].tolist().index(end) + 1
        labels[start:stop] = ids[start:stop]
    return given | {"labels": labels[None]}


def gradients_of(model):
    """A stack of experts is named as a layer's weight would be."""
    return {
        f"gradient {key}{'.weight' if key.endswith('_proj') else ''}": parameter.grad
        for key, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def random_models(folder, models, row, length):
    """Saves each model, with its inputs for the row, its loss, gradients and greedy answer."""
    for name, (settings, processing) in models.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **settings)
        model = AutoModelForImageTextToText.from_config(config)
        for key, parameter in model.named_parameters():
            parameter.data.normal_(float(parameter.ndim == 1 and "bias" not in key), 0.25)
        lengthen_memory(model)
        model.save_pretrained(folder / name)
        image_processor(name)(**processing).save_pretrained(folder / name)
        model = load(folder / name)
        given = taught(model, folder / name, row)
        loss = model(**given).loss
        loss.backward()
        found = gradients_of(model)
        if "image_grid_thw" in given:
            named = {
                key: given[key] for key in ("input_ids", "mm_token_type_ids", "image_grid_thw")
            }
            found["position_ids"] = model.model.get_rope_index(**named)[0]
        prompt = inputs_of(folder / name, config, row["messages"][:-1], row["images"], True)
        model.generation_config.eos_token_id = model.generation_config.pad_token_id = None
        answer = model.generate(**prompt, do_sample=False, max_new_tokens=length)[0, -length:]
        found |= given | {"loss": loss.detach()[None], "answer": answer}
        arrays = {key: value.contiguous().clone() for key, value in found.items()}
        safetensors.torch.save_file(arrays, folder / name / "expected.safetensors")


def router_losses(folder, model, rows, lambdas):
    """ERNIEKit's three and the load, for each router over its own tokens of unpacked rows."""
    path, model = model, load(model)
    routers = {name: own for name, own in model.named_modules() if name.endswith("_moe.gate")}
    seen = {router: [] for router in routers.values()}
    for router in seen:
        router.register_forward_hook(lambda router, _, output: seen[router].append(output))
    scores, labels = [], []
    for row in rows:
        given = taught(model, path, row)
        own = given.pop("labels")[0, 1:]
        given = {
            key: value[:, :-1] if key.endswith("ids") else value for key, value in given.items()
        }
        scores.append(model(**given).logits[0])
        labels.append(own)
    losses, loads = dict.fromkeys(lambdas, 0), []
    for router, outputs in seen.items():
        logits, _, chosen = map(torch.cat, zip(*outputs))
        probabilities, experts = logits.softmax(1), logits.shape[1]
        likeliest = probabilities.topk(router.top_k).indices.flatten().bincount(minlength=experts)
        losses["moe_aux_loss"] += experts * (likeliest / len(logits) * probabilities.mean(0)).sum()
        losses["moe_z_loss"] += logits.logsumexp(1).square().mean()
        units = torch.nn.functional.normalize(router.weight)
        losses["moe_orthogonal_loss"] += (units @ units.T - torch.eye(experts)).square().mean()
        loads.append(chosen.flatten().bincount(minlength=experts) * experts / chosen.numel())
    loss = torch.nn.functional.cross_entropy(torch.cat(scores), torch.cat(labels))
    (loss + sum(lambdas[name] * losses[name] for name in lambdas)).backward()
    loads = torch.stack(loads)
    of_load = {"expert_load_max": loads.max(), "expert_load_spread": loads.std(correction=0)}
    return {
        "figures": {name: own.item() for name, own in {"loss": loss, **losses, **of_load}.items()},
        "gradient norms": {f"{n}.weight": r.weight.grad.norm().item() for n, r in routers.items()},
    }


def grids(folder, processors, sizes):
    """For each size: the tiles' rows and columns, or the patches', or None if it is refused."""

    def grid(name, processor, size):
        more = {"return_row_col_info": True} if name == "idefics3" else {}
        try:
            found = processor(images=[Image.new("RGB", size)], do_normalize=False, **more)
        except ValueError:
            return None
        if more:
            return "{} {}".format(found["rows"][0][0], found["cols"][0][0])
        return "{} {}".format(*found["image_grid_thw"][0][1:])

    made = {name: image_processor(name)(**settings) for name, settings in processors.items()}
    return {name: [grid(name, own, size) for size in sizes] for name, own in made.items()}


@torch.no_grad()
def losses(folder, models, row):
    found = {}
    for name, paths in models.items():
        model = load(*paths)
        found[name] = model(**taught(model, paths[0], row)).loss.item()
    return found


@torch.no_grad()
def real_model(folder, name, cases):
    """For each longest edge and list of one-answer rows: the loss, and a greedy answer."""
    model, replies = load(name), []
    for edge, rows in cases:
        processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": edge})
        total = count = 0
        for question, answer, file in rows:
            parts = [{"type": "image"}, {"type": "text", "text": question}]
            prompt = processor.apply_chat_template(
                [{"role": "user", "content": parts}], add_generation_prompt=True
            )
            asked, given = (
                processor(text=text, images=[Image.open(file)], return_tensors="pt")
                for text in (prompt, f"{prompt} {answer}<end_of_utterance>")
            )
            start, ids = asked["input_ids"].shape[1], given["input_ids"][0]
            scores = model(**given).logits[0, start - 1 : -1].double()
            total += torch.nn.functional.cross_entropy(scores, ids[start:], reduction="sum").item()
            count += len(ids) - start
        said = model.generate(**asked, do_sample=False, max_new_tokens=16)[0, start:]
        replies.append(
            {"loss": total / count, "tokens": count, "answer": processor.decode(said, True)}
        )
    return replies


if __name__ == "__main__":
    torch.set_num_threads(1)  # With more, a process's first pass has been seen to be less exact.
    main(globals())
