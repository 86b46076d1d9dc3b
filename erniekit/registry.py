"""What plugs in: one line for each stage, loss, metric, tracker, hub, model family and row format.

A line names its class as text. So the settings can check a name without importing what it means,
which may need Paddle.
"""

import pkgutil
from typing import Any, NamedTuple


class Stage(NamedTuple):
    reader: str
    #: None where `loss_type` names it.
    loss: str | None = None
    #: Takes the reader's place for a model with a tower.
    vision_reader: str | None = None


class LossType(NamedTuple):
    loss: str
    #: Its own among the settings that other losses refuse.
    takes: tuple[str, ...] = ()


_VISION_READER = "readers.vision:VisionSFTReader"

STAGES = {
    "SFT": Stage("readers.sft:SFTReader", "losses.token:TokenLoss", _VISION_READER),
    "DPO": Stage("readers.dpo:DPOReader"),
    "KTO": Stage("readers.kto:KTOReader", "losses.kto:KTO"),
    "PT": Stage("readers.text:TextReader", "losses.token:TokenLoss"),
    "VL-SFT": Stage(_VISION_READER, "losses.token:TokenLoss"),
    "OCR-VL-SFT": Stage(_VISION_READER, "losses.token:TokenLoss"),
}

LOSS_TYPES = {
    "sigmoid": LossType("losses.sigmoid:Sigmoid", ("label_smoothing", "offset_alpha")),
    "ipo": LossType("losses.ipo:IPO"),
    "simpo": LossType("losses.simpo:SimPO", ("label_smoothing",)),
    "orpo": LossType("losses.orpo:ORPO"),
    "or": LossType("losses.odds_ratio:OddsRatio"),
    "hinge": LossType("losses.hinge:Hinge"),
    "dpop": LossType("losses.dpop:DPOP"),
    "kto_pair": LossType("losses.kto_pair:KTOPair"),
    "sppo_hard": LossType("losses.sppo_hard:SPPOHard"),
    "nca_pair": LossType("losses.nca_pair:NCAPair"),
}

METRICS = {
    "exact_match": "metrics.exact_match:ExactMatch",
    "edit_distance": "metrics.edit_distance:EditDistance",
    "json_fields": "metrics.json_fields:JsonFields",
    "tool_calls": "metrics.tool_calls:ToolCalls",
    "number": "metrics.number:LastNumber",
    "rouge_l": "metrics.rouge_l:RougeL",
}

TRACKERS = {
    "visualdl": "trackers.visualdl:VisualDL",
    "tensorboard": "trackers.tensorboard:TensorBoard",
    "wandb": "trackers.wandb:WandB",
    "swanlab": "trackers.swanlab:SwanLab",
}

HUBS = {
    "huggingface": "hubs.huggingface:HuggingFace",
    "modelscope": "hubs.modelscope:ModelScope",
    "aistudio": "hubs.aistudio:AIStudio",
}

#: By the `model_type` of config.json.
FAMILIES = {
    "llama": "models.families.llama:Llama",
    "qwen2": "models.families.qwen2:Qwen2",
    "qwen3": "models.families.qwen3:Qwen3",
    "ernie4_5": "models.families.ernie4_5:Ernie45",
    "granite": "models.families.granite:Granite",
    "ernie4_5_moe": "models.families.ernie4_5_moe:Ernie45Moe",
    "qwen3_moe": "models.families.qwen3_moe:Qwen3Moe",
    "granitemoe": "models.families.granite:GraniteMoe",
    "idefics3": "models.families.smolvlm:Idefics3",
    "smolvlm": "models.families.smolvlm:SmolVLM",
    "paddleocr_vl": "models.families.paddleocr_vl:PaddleOCRVL",
    "qwen3_vl": "models.families.qwen3_vl:Qwen3VL",
}

#: For the families that take pictures, the rule that makes their tokens and pixels.
PROCESSORS = {
    "idefics3": "data.pictures.tiles:Tiles",
    "smolvlm": "data.pictures.tiles:Tiles",
    "paddleocr_vl": "data.pictures.grids:PaddleOCRGrid",
    "qwen3_vl": "data.pictures.grids:QwenGrid",
}

#: A row has the first format that recognises it.
ROW_FORMATS = {
    "hh": "data.rows.formats.transcripts:Transcripts",
    "messages": "data.rows.formats.messages:Messages",
    "sharegpt": "data.rows.formats.sharegpt:ShareGPT",
    "erniekit": "data.rows.formats.erniekit:ErnieKit",
    "erniekit_vl": "data.rows.formats.erniekit_vl:ErnieKitVL",
    "alpaca": "data.rows.formats.alpaca:Alpaca",
    "pairs": "data.rows.formats.pairs:Pairs",
    "openai_preference": "data.rows.formats.openai_preference:OpenAIPreference",
    "gemini": "data.rows.formats.gemini:Gemini",
    "exchanges": "data.rows.formats.exchanges:Exchanges",
    "moss": "data.rows.formats.moss:Moss",
    "ultrachat": "data.rows.formats.ultrachat:UltraChat",
    "input": "data.rows.formats.inputs:Inputs",
    "classification": "data.rows.formats.classification:Classification",
    "text": "data.rows.formats.text:Text",
}


def load(line: str) -> Any:
    return pkgutil.resolve_name(f"erniekit.{line}")
