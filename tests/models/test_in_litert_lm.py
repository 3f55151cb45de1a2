"""A pretrained chat model answers in Google's own runtime."""

import litert_lm
import pytest
import torch
import transformers

import transplant

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Which river flows through it?"]
MAX_TOKENS = 48


def test_smollm2_answers_with_transformers_own_words(tmp_path):
    path = tmp_path / "smollm2.litertlm"
    transplant.convert_pretrained(f"hf:{NAME}", generate=True, context=512).save(path)
    with (
        litert_lm.Engine(str(path), cache_dir=":nocache") as engine,
        engine.create_conversation(max_output_tokens=MAX_TOKENS) as conversation,
    ):
        answers = [conversation.send_message(question)["content"][0]["text"] for question in QUESTIONS]

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    messages = []
    for question, answer in zip(QUESTIONS, answers, strict=True):
        messages.append({"role": "user", "content": question})
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**given, max_new_tokens=MAX_TOKENS, do_sample=False)[0, given["input_ids"].shape[1] :]
        assert answer == tokenizer.decode(new, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    assert "Paris" in answers[0]
