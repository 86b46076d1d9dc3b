"""The self-contained pages that `check` and `preview` write with `--html`."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from erniekit.checkpoint.output_files import OutputFile
from erniekit.config import Config
from erniekit.data.batching.plan import Plan
from erniekit.data.images.files import thumbnail
from erniekit.data.index.dataset import Dataset
from erniekit.data.inspection import shown_branches, summarise
from erniekit.utils.files import remove_partials, write_text
from erniekit.utils.text import printable

_BINS = 24
_SAMPLES_PER_SOURCE = 3


def write_check_page(
    output: OutputFile, config: Config, datasets: dict[str, Dataset], report: dict[str, Any]
) -> None:
    splits = [
        {
            "title": "Training data" if split == "train" else "Evaluation data",
            "plan": summarise(Plan(dataset, seed=config.finetuning.seed, split=split)),
            "histograms": {
                "Tokens in a sample": _histogram(_per_sample(dataset, "size")),
                "Trained tokens in a sample": _histogram(_per_sample(dataset, "trained")),
            },
            "samples": [
                shown
                for ids in dataset.members()
                for sample_id in ids[:_SAMPLES_PER_SOURCE]
                for shown in list(shown_branches(dataset, sample_id))[:4]
            ],
        }
        for split, dataset in datasets.items()
        if any(map(len, dataset.sources))
    ]
    write_page(output, "check", config=config, report=report, splits=splits)


def write_page(output: OutputFile, verb: str, **content: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": "{:,}".format, "percent": "{:.1%}".format}
    environment.filters["thumbnail"] = thumbnail
    page = environment.get_template(f"{verb}.jinja").render(verb=verb, **content)
    output.path.parent.mkdir(parents=True, exist_ok=True)
    remove_partials(output.path)
    write_text(output.path, printable(page))
    output.note_written()


def _per_sample(dataset: Dataset, column: str) -> NDArray[Any]:
    parts = []
    for source in dataset.sources:
        running = np.cumsum(np.append(0, source.index.pieces[column]))
        first, count = source.samples["first_piece"], source.samples["piece_count"]
        parts.append(running[first + count] - running[first])
    return np.concatenate(parts)


def _histogram(values: NDArray[Any]) -> dict[str, Any]:
    width = int(values.max()) // _BINS + 1
    counts = np.bincount(values // width).tolist()
    return {
        "bars": [(n * width, (n + 1) * width - 1, count) for n, count in enumerate(counts)],
        "tallest": max(counts),
        "median": int(np.median(values)),
        "longest": int(values.max()),
    }
