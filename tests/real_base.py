"""LoRA on a real base model, which has never seen the end of a turn: make test-base"""

from support.running import AS_A_USER, ROOT, metrics, run

MODEL = "HuggingFaceTB/SmolLM2-135M"


def test_it_learns_to_stop(tmp_path):
    words = [f"model_name_or_path={MODEL}", "chat_template=chatml", f"output_dir={tmp_path}"]
    words += ["eval_metrics=json_fields", "max_new_tokens=80", "max_evaluate_steps=1"]
    printed = run("train", "configs/lora.yaml", *words, cwd=ROOT, **AS_A_USER)
    print(printed)
    assert "has never learned <|im_end|>" in printed
    (_, before), (_, after) = metrics(tmp_path, "answers_cut_off")
    assert before > 0 and after == 0
