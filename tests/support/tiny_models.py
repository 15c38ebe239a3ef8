"""Pretrained models of a few thousand weights, made on the spot and saved as their library does."""

import json

import numpy as np
import torch

GOOD, BAD = ["fine", "great", "lovely"], ["awful", "dull", "poor"]
FILLERS = ["the", "film", "was", "very", "a", "plot"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *GOOD, *BAD, *FILLERS]
ENCODER = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 24,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}


def reviews(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(["bad", "good"], count)
    texts = [
        " ".join([*rng.choice(FILLERS, rng.integers(4)), rng.choice(BAD if y == "bad" else GOOD)])
        for y in labels
    ]
    return texts, labels.tolist()


def pictures(count, seed=0):
    """Each is brighter in the channel that its label names."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    noise = rng.integers(0, 90, (count, 12, 12, 3))
    return (noise + 150 * np.eye(3)[labels][:, None, None]).astype(np.uint8), labels


def text_model(folder, kind="bert", seed=0):
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    torch.manual_seed(seed)
    sizes = {"vocab_size": len(WORDS), "initializer_range": 0.3}
    nets = {
        "bert": lambda: hf.BertModel(hf.BertConfig(**ENCODER)),
        "sentences": lambda: hf.BertModel(hf.BertConfig(**ENCODER)),
        "no-pooler": lambda: hf.BertForMaskedLM(hf.BertConfig(**ENCODER)),
        "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**ENCODER)),
        "distilbert": lambda: hf.DistilBertModel(
            hf.DistilBertConfig(dim=16, hidden_dim=16, n_layers=1, n_heads=2, **sizes)
        ),
        "bart": lambda: hf.BartModel(
            hf.BartConfig(
                vocab_size=len(WORDS),
                d_model=16,
                encoder_layers=1,
                decoder_layers=1,
                encoder_ffn_dim=16,
                decoder_ffn_dim=16,
                pad_token_id=0,
                eos_token_id=3,
            )
        ),
        "gpt2": lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3, **sizes)
        ),
    }
    nets[kind]().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [("[CLS]", 2), ("[SEP]", 3)]
    words.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=special)
    hf.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]").save_pretrained(folder)
    if kind == "sentences":
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(
            json.dumps({"pooling_mode_mean_tokens": True})
        )
    return f"hf:{folder}"


CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def language_model(folder, kind="chat", positions=96):
    """Each byte is a token, so any text decodes to itself."""
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    special = ["<pad>", "</s>", "<end>", "<s>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    letters.add_special_tokens(special)
    if form := {"t5": "$A </s>", "llama": "<s> $A"}.get(kind):
        marks = [("</s>", 1), ("<s>", 3)]
        letters.post_processor = processors.TemplateProcessing(form, special_tokens=marks)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="</s>", model_max_length=positions
    )
    tokenizer.chat_template = CHAT_TEMPLATE if kind == "chat" else None
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokens), "eos_token_id": 1, "bos_token_id": 3}
    if kind == "t5":
        sizes |= {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        net = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))
    elif kind == "gpt2":
        sizes |= {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": positions}
        net = hf.GPT2LMHeadModel(hf.GPT2Config(initializer_range=0.2, **sizes))
    else:
        sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        config = hf.LlamaConfig(num_attention_heads=2, initializer_range=0.2, **sizes)
        net = hf.LlamaForCausalLM(config)
    net.save_pretrained(folder)
    return f"hf:{folder}"


def questions(count):
    """Records whose answer follows from the prompt's last letter."""
    prompts = ["x" * (n % 5) + "ab"[n % 2] for n in range(count)]
    return [{"prompt": each, "answer": "no" if "a" in each else "yes"} for each in prompts]


def tagged(count):
    texts = reviews(count)[0]
    tag_of = dict.fromkeys(GOOD, "B-good") | dict.fromkeys(BAD, "B-bad") | {"plot": "I-good"}
    return [{"tokens": t.split(), "tags": [tag_of.get(w, "O") for w in t.split()]} for t in texts]


def write_records(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(path)


def image_model(folder, kind="timm", seed=0):
    torch.manual_seed(seed)
    if kind == "timm":
        import timm

        sizes = {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32), "crop_pct": 0.8}
        net = timm.create_model("test_resnet", pretrained_cfg_overlay=sizes)
        timm.models.save_for_hf(net, str(folder), safe_serialization=True)
        return f"timm:{folder}"
    import transformers as hf

    if kind == "vit":
        sizes = {key: each for key, each in ENCODER.items() if key != "vocab_size"}
        hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(folder)
        hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
        hf.ResNetModel(config).save_pretrained(folder)
        hf.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8).save_pretrained(folder)
    return f"hf:{folder}"
