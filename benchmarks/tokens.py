"""Tokens a second in fine-tuning, against a plain loop: `python -m benchmarks.tokens DATA`.

Both train LoRA of rank 8 on batches of 16 from `top`, with all the machine's cores. A token is one
of a sample's chat, without padding. Starting and scoring are left out of both.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers

import fedmoo_app
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.server.server import Server

MODEL, BATCH, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 3


def plain_seconds(rows: list[tuple[list[int], int]]) -> float:
    """After one batch to warm up. A row has its ids and its prompt's length."""
    torch.set_num_threads(usable_cores())
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    began = 0.0
    for step, batch in enumerate(
        [rows[:2], *(rows[n:][:BATCH] for n in range(0, len(rows), BATCH))]
    ):
        began = time.perf_counter() if step == 1 else began
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each, _ in batch], True, -100)
        is_answer = torch.arange(ids.shape[1]) >= torch.tensor([[start] for _, start in batch])
        labels = ids.where(is_answer, -100)
        model(ids.clamp(min=0), attention_mask=ids >= 0, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began


def own_seconds(records: list[dict[str, str]]) -> float:
    """Of the second round, in which a client on each core passes over its samples once."""
    close_round, ends = Server.close_round, []

    def timed(*arguments):
        result = close_round(*arguments)
        ends.append(time.perf_counter())
        return result

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Server, "close_round", timed):
        (data := Path(folder, "top")).mkdir()
        for split, own in (("train", records), ("test", records[:2])):
            (data / f"{split}.jsonl").write_text("\n".join(map(json.dumps, own)))
        config = dict.fromkeys(("num-partitions", "n-ac", "n-sc"), usable_cores())
        config |= {"task": "language-model", "model": f"hf:{MODEL}", "trainable": "lora:8"}
        config |= {"num-server-rounds": 2, "local-epochs": 1, "batch-size": BATCH}
        config |= {"validation-fraction": 0, "eval-clients": 0, "eval-every": 0, "device": "cpu"}
        fedmoo_app.run(config, dataset=data, output_dir=Path(folder, "run"), log=lambda _: None)
    return ends[1] - ends[0]


def main(data: str) -> None:
    lines = Path(data, "top", "train.jsonl").read_text().splitlines()
    records = list(map(json.loads, random.Random(0).sample(lines, usable_cores() * STEPS * BATCH)))
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for each in records:
        chat = [{"role": "user", "content": each["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        rows.append(
            ([*prompt, *tokenizer.encode(each["answer"]), tokenizer.eos_token_id], len(prompt))
        )
    tokens = sum(len(ids) for ids, _ in rows)
    own, plain = tokens / own_seconds(records), tokens / plain_seconds(rows)
    print(f"fedmoo: {own:.0f}; a plain loop: {plain:.0f}; ratio: {own / plain:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
