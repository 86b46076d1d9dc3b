"""The baseline: PaddleNLP's own Llama and Trainer, a row at a time, with our CPU settings."""

import json
import sys
import tempfile
import time

from erniekit import SFTReader, hub
from erniekit.device import import_paddle


def main(data, model_name, rows_per_step=8):
    paddle = import_paddle()
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    from erniekit.models.store.files import ModelFiles
    from erniekit.models.store.tuned import load_tuned
    from erniekit.runtime import Runtime

    rows = []
    for batch in SFTReader(data, model_name, packing=False):
        length = int(batch["position_ids"].max()) + 1
        rows.append({key: batch[key].numpy()[0, :length] for key in ("input_ids", "labels")})
    folder = hub.model_folder(model_name)
    settings = json.loads((folder / "config.json").read_text()) | {"torch_dtype": "float32"}
    model = LlamaForCausalLM(LlamaConfig(**settings))
    weights = load_tuned(ModelFiles(model_name), None, Runtime(device="cpu")).state_dict()
    model.set_state_dict({name.replace("model.", "llama."): w for name, w in weights.items()})
    del weights
    moments = []

    class StepClock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            moments.append(time.perf_counter())

        def on_step_end(self, *_, **__):
            moments.append(time.perf_counter())

    class Rows(paddle.io.Dataset):
        def __getitem__(self, number):
            return rows[number]

        def __len__(self):
            return len(rows)

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            device="cpu",
            per_device_train_batch_size=1,
            gradient_accumulation_steps=rows_per_step,
            num_train_epochs=1,
            save_strategy="no",
            report_to=[],
        )
        Trainer(model=model, args=arguments, train_dataset=Rows(), callbacks=[StepClock()]).train()
    print(json.dumps({"rows_per_second": len(rows) / (moments[-1] - moments[0])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
