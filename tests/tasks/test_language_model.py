import csv
import json
import math
import re

import peft
import pytest
import torch
import transformers
from job_kinds import run_until_round_two, token_job
from safetensors.torch import load_file
from tiny_models import CHAT_TEMPLATE, language_model, questions, text_model, write_records
from typer.testing import CliRunner

import fedmoo_app
from fedmoo_app import FedmooError, SettingError
from fedmoo_app.cli.main import app
from fedmoo_app.data.assembly import make_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.launch.local_sites import split_into_sites
from fedmoo_app.settings import parse_settings
from fedmoo_app.tasks.networks.blueprint import Blueprint
from fedmoo_app.tasks.pretrained import memory, token_models

pytestmark = pytest.mark.slow

RECORDS = questions(60)
PROMPTS = [each["prompt"] for each in RECORDS[:10]]
QUICK = {"task": "language-model", "num_server_rounds": 2, "local_steps": 2, "num_partitions": 2}
QUICK |= {"n_ac": 2, "n_sc": 2}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: language_model(root / kind, kind) for kind in ("chat", "gpt2", "llama", "t5")}


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "questions.jsonl", RECORDS)


def by_its_readme(folder, prompt, model=None):
    """The export's own code, which uses transformers alone."""
    code = re.search(
        r"```python\n(.*?)\n(# The adapters|```)", (folder / "README.md").read_text(), re.S
    )
    lines = code[1].splitlines()[model is not None :]
    names = {"transformers": transformers, "folder": folder, "prompt": prompt, "model": model}
    exec("\n".join(lines), names)
    return names["text"]


@pytest.mark.parametrize("kind", ["chat", "gpt2", "llama", "t5"])
def test_the_loss_is_that_of_transformers_and_the_export_generates_the_same(
    fit, made, data, tmp_path, kind
):
    summary = fit(dataset=data, model=made[kind], learning_rate=0.05, **QUICK)
    assert all(".lora_" in name for name in load_file(f"{summary['folder']}/model.safetensors"))
    saved = fedmoo_app.load_model(summary["folder"])
    folder = saved.export(tmp_path / "out")
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    net, tokenizer = (
        auto.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    total = count = 0
    for each in RECORDS[:10]:
        forms = {"chat": ("<u>{}<end>\n<a>", "{}<end>"), "t5": ("{}", "{}</s>")}
        before, after = forms.get(kind, ("{}\n", "{}</s>"))
        prompt = tokenizer(before.format(each["prompt"]))["input_ids"]
        answer = tokenizer(after.format(each["answer"]), add_special_tokens=False)["input_ids"]
        ids, labels = prompt + answer, [-100] * len(prompt) + answer
        ids, labels = (prompt, answer) if kind == "t5" else (ids, labels)
        total += net(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * len(answer)
        count += len(answer)
    scores = saved.evaluate(write_records(tmp_path / "some.jsonl", RECORDS[:10]))
    assert scores["loss"] == pytest.approx(total / count, rel=1e-4)
    assert scores["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-3)

    own = saved.generate(PROMPTS[:5], max_new_tokens=6)
    config = transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=6)
    config.save_pretrained(folder)
    base = auto.from_pretrained(made[kind][3:])
    base.generation_config = config
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")
    assert [by_its_readme(folder, prompt, adapted) for prompt in PROMPTS[:5]] == own
    assert by_its_readme(folder, PROMPTS[4]) == own[4]


@pytest.mark.parametrize("kind", ["chat", "t5"])
def test_exact_match_is_the_share_of_generated_answers_that_are_right(
    fit, made, data, tmp_path, kind
):
    more = {"trainable": "all", "learning_rate": 0.01, "local_steps": 14, "num_server_rounds": 3}
    folder = fit(dataset=data, model=made[kind], **QUICK | more)["folder"]
    records = [*RECORDS[:6], {"prompt": "xa", "answer": "n"}, {"prompt": "xa", "answer": "not"}]
    new, output = write_records(tmp_path / "new.jsonl", records), tmp_path / "answers.csv"
    assert CliRunner().invoke(app, ["predict", folder, new, "-o", str(output)]).exit_code == 0
    said = [row["prediction"] for row in csv.DictReader(output.open())]
    assert said == ["no", "yes"] * 3 + ["no"] * 2
    saved = fedmoo_app.load_model(folder)
    assert saved.evaluate(new)["exact_match"] == 6 / 8
    chat = [{"role": "user", "content": "xb"}, {"role": "assistant", "content": "no"}]
    assert saved.generate(chat) == saved.predict("xb") == ["yes"]


def test_a_templates_date_and_what_it_puts_before_answers_change_no_answer(fit, tmp_path):
    model = language_model(tmp_path / "m")
    template = CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ '(no) ' * (m.role == 'assistant') }}{{ m.content }}"
    )
    (tmp_path / "m/chat_template.jinja").write_text("{{ strftime_now('%y') }}" + template)
    data = write_records(tmp_path / "d.jsonl", [{"prompt": "a", "answer": "no"}] * 20)
    more = {"trainable": "all", "learning_rate": 0.02, "local_steps": 15, "n_sc": 1}
    summary = fit(dataset=data, model=model, **QUICK | more)
    saved = fedmoo_app.load_model(summary["folder"])
    assert (summary["test"]["exact_match"], saved.generate("a")) == (1, ["no"])
    folder = saved.export(tmp_path / "out")
    assert by_its_readme(folder, "a") == "no"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False).startswith("25<u>a")


def test_plain_text_has_no_exact_match_and_is_continued(fit, made, tmp_path):
    (tmp_path / "notes.txt").write_text("abc, abc\n\n" * 30 + "abc" * 50)
    more = {"trainable": "all", "learning_rate": 0.02, "local_steps": 10}
    summary = fit(dataset=tmp_path / "notes.txt", model=made["gpt2"], **QUICK | more)
    assert "exact_match" not in summary["test"]
    assert any("1 of 31 texts are cut to fit the model's 96" in n for n in summary["notes"])
    saved = fedmoo_app.load_model(summary["folder"])
    assert saved.generate("abc, a", max_new_tokens=2) == ["bc"]
    assert saved.evaluate(tmp_path / "notes.txt")["samples"] == 31


@pytest.mark.parametrize("kind", ["chat", "gpt2"])
def test_grouping_recomputing_and_a_shared_start_change_no_gradient(made, monkeypatch, kind):
    x = [f"Always say: {each}" for each in PROMPTS]
    options = ReadOptions(target_kind="token", pretrained=made[kind])
    data = make_dataset("d", x, PROMPTS[::-1], options=options)
    model = Blueprint(made[kind], "all", 0, data.schema, 1).build()

    def gradients():
        loss = model(torch.tensor(data.x_train).long().mT)[:, 0].sum()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    assert model.shares_start
    with monkeypatch.context() as patch:
        patch.setattr(token_models, "_MOST_KEPT", 0)
        patch.setattr(token_models, "_PASS_TOKENS", {True: 40})
        thrifty = gradients()
    model.shares_start = False
    torch.testing.assert_close(thrifty, gradients(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("language-model", {"criteria": "proximal:0.1", "codec": "lattice"}),
        ("token-classification", {"secure-aggregation": True, "n-sc": 3}),
    ],
)
def test_sites_resume_and_score_as_their_pooled_samples(
    make_grid, on_grid, monkeypatch, tmp_path, task, more
):
    config = token_job(task, tmp_path) | more
    settings, sites = split_into_sites(parse_settings(config), 3, tmp_path / "sites")
    nodes = [site.model_dump(by_alias=True, exclude_unset=True) for site in sites]
    whole = on_grid(make_grid(nodes), settings.as_config()).summary
    config = settings.as_config() | {"output-dir": str(tmp_path / "run"), "resume": True}
    grid = make_grid(nodes)
    run_until_round_two(lambda: on_grid(grid, config), monkeypatch)
    assert on_grid(grid, config).summary["weights_sha256"] == whole["weights_sha256"]
    pooled = fedmoo_app.load_model(whole["folder"]).evaluate(tmp_path / "sites", site_folders=True)
    assert whole["test"] == pytest.approx({key: pooled[key] for key in whole["test"]}, rel=1e-4)


def test_a_planned_run_on_nodes_resumes_locally(
    make_grid, on_grid, monkeypatch, made, data, tmp_path
):
    config = {"dataset": data, "task": "language-model", "model": made["chat"], "device": "cpu"}
    config |= {"num-partitions": 3, "budget-mb": 0.1, "compute-limit": 0.25}
    config |= {"output-dir": str(tmp_path / "run"), "resume": True}
    run_until_round_two(
        lambda: on_grid(make_grid(2), parse_settings(config).as_config()), monkeypatch
    )
    used = fedmoo_app.run(config)["config"]
    assert (used["trainable"], used["optimizer"]) == ("lora:8", "adamw")
    assert used["num-server-rounds"] * used["n-sc"] * used["local-steps"] * 7 <= 0.25 * 8 * 60


@pytest.mark.parametrize("unit", ["client", "sample"])
def test_under_privacy_a_bad_record_is_unused_and_no_error(fit, made, tmp_path, unit):
    data = write_records(tmp_path / "d.jsonl", [*RECORDS, {"prompt": "x" * 80, "answer": None}])
    summary = fit(dataset=data, model=made["chat"], privacy=unit, epsilon=8, batch_size=4, **QUICK)
    assert summary["privacy"]["epsilon"] > 0
    assert fedmoo_app.load_model(summary["folder"]).preprocessing.schema.input_shape == (2, 96)


def test_the_tasks_defaults_are_not_chosen_and_survive_a_stored_config():
    settings = parse_settings({"task": "language-model", "optimizer": "sgd", "local-epochs": 2})
    for each in (
        settings,
        parse_settings(settings.as_config()),
        parse_settings(settings.as_listed()),
    ):
        assert (each.trainable, each.optimizer, each.local_steps) == ("lora:4", "sgd", 0)
        assert not each.chosen_keys & {"trainable", "learning-rate", "num-server-rounds"}
    assert settings.updated({"trainable": "all"}).learning_rate == 0.00005


def test_what_cannot_work_is_refused_before_training(fit, made, data, tmp_path, monkeypatch):
    plain = write_records(tmp_path / "plain.jsonl", [{"text": "ab"}] * 20)
    refused = {
        "must be hf:NAME": {"model": "cnn"},
        "needs a causal model": {"model": text_model(tmp_path / "bert")},
        "no new head": {"trainable": "head"},
        "computes its own loss": {"objectives": "torch:add"},
        "needs prompts with answers": {"dataset": plain, "model": made["t5"]},
    }
    for words, keys in refused.items():
        with pytest.raises(FedmooError, match=words):
            fit(**QUICK | {"dataset": data, "model": made["chat"]} | keys)
    # Its config alone shows that, so it needs no weights.
    config = tmp_path / "large" / "config.json"
    large = language_model(config.parent)
    (config.parent / "model.safetensors").unlink()
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 2**23}))
    monkeypatch.setattr(memory, "_memory", lambda: 16 * 10**9)
    with pytest.raises(SettingError, match=r"805 million weights need about 19\.3 GB.*=lora"):
        fit(dataset=data, model=large, trainable="all", **QUICK)
