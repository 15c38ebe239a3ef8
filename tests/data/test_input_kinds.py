import csv

import numpy as np
import pytest
import torch
from tiny_models import reviews

import fedmoo_app
from fedmoo_app import FedmooError
from fedmoo_app.data.loading import load_dataset
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.data.text import MOST_TOKENS, token_ids

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
Y = np.arange(120) % 2
TEXTS, MOODS = reviews(200)


def trained(fit, x, **changes):
    summary = fit(x=x, y=Y, **changes)
    return summary, fedmoo_app.load_model(summary["folder"], model=changes.get("model", ""))


def test_each_channel_of_a_signal_is_scaled_on_its_own(fit):
    waves = np.sin(np.arange(40) * (0.3 + Y[:, None]))
    x = np.stack([1000 + 200 * RNG.normal(size=waves.shape), waves / 1000], axis=1)
    summary, saved = trained(fit, x, input_kind="signal")
    given = saved.preprocess(x)
    assert given.shape == x.shape and summary["test"]["accuracy"] > 0.9
    np.testing.assert_allclose(given.std(dim=(0, 2)), 1, atol=0.05)
    assert np.corrcoef(given[:, 1].flatten(), waves.flatten())[0, 1] > 0.9999
    assert isinstance(saved.module[0], torch.nn.Conv1d) and saved.predict(x[1]) == ["1"]
    with pytest.raises(FedmooError, match=r"signal inputs of shape \(2, 40\), not .*\(40, 2\)"):
        saved.predict(x.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("shape", "kind", "taken"),
    [
        ((6, 7, 8), "volume", (1, 6, 7, 8)),
        ((2, 6, 7, 8), "auto", (2, 6, 7, 8)),
        ((6, 7, 8, 2), "volume", (2, 6, 7, 8)),
        ((9,), "signal", (1, 9)),
        ((3, 4), "table", (12,)),
    ],
)
def test_the_built_in_model_adapts(fit, shape, kind, taken):
    x = (RNG.normal(size=(*shape[::-1], 120)) + 2 * Y).T
    summary, saved = trained(fit, x, input_kind=kind)
    assert saved.preprocess(x).shape[1:] == taken and summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (2, 1, 3, 2, 2)])
def test_raw_inputs_reach_the_model_untouched(fit, shape):
    x = (5 + RNG.normal(size=(120, *shape))).astype(np.float32)
    saved = trained(fit, x, input_kind="raw", model="own_code:dense", num_server_rounds=1)[1]
    np.testing.assert_array_equal(saved.preprocess(x), x)


@pytest.mark.parametrize("model", ["own_code:Reader", "cnn", "mlp"])
def test_tokens_stay_whole_numbers(fit, model):
    x = np.column_stack([28 + Y, RNG.integers(0, 20, (120, 5))])
    summary, saved = trained(fit, x, input_kind="tokens", model=model, batch_size=4)
    assert torch.equal(saved.preprocess(x), torch.tensor(x)) and summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("x", "said"),
    [
        (
            RNG.normal(size=(120, 6, 30)),
            "grey images of 6 x 30; for channels over time set input-kind=signal",
        ),
        (RNG.integers(0, 9, (120, 6)), "for token ids set input-kind=tokens"),
        (RNG.normal(size=(120, 6, 6, 6)), "set input-kind=volume"),
        (RNG.normal(size=(120, 6)), ""),
        (np.ones((120, 8, 8), np.uint8), ""),
    ],
)
def test_a_guess_is_told(fit, x, said):
    log = fit(x=x, y=Y, num_server_rounds=1)["log"]
    assert said in log and ("Inputs: guessed" in log) == bool(said)


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        (np.full((120, 3), 0.5), "tokens", "holds 0.5, but tokens are whole numbers"),
        (np.ones((120, 3)), "image", "input-kind=image takes N x H x W"),
        (np.ones((120, 2, 2, 2)), "signal", "N x C x T"),
        (np.ones((120, 1, 1, 1, 1, 1)), "auto", "input-kind=raw"),
        (TEXTS[:120], "table", "its samples are text"),
    ],
)
def test_arrays_of_another_kind_are_refused(fit, x, kind, message):
    with pytest.raises(FedmooError, match=message):
        fit(x=x, y=Y, input_kind=kind)


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        rows = (
            (f"{text}, I said on day {n}", n % 7, y)
            for n, (text, y) in enumerate(zip(TEXTS, MOODS, strict=True))
        )
        csv.writer(file).writerows([("The Review", "stars", "label"), *rows])
    return tmp_path / "reviews.csv"


def test_a_text_column_trains_and_predicts_from_strings_or_tables(fit, table):
    summary = fit(dataset=table, text_column="the review")
    saved = fedmoo_app.load_model(summary["folder"])
    assert summary["test"]["accuracy"] > 0.9 and saved.evaluate(table)["accuracy"] > 0.9
    assert saved.predict(["GREAT film!", "so dull"]) == ["good", "bad"]
    assert saved.predict("a.csv was lovely " * 500) == saved.predict({"the_review": ["lovely"]})
    assert len(saved.predict(str(table))) == 200 and len(saved.predict("")) == 1


def test_a_dropped_text_column_suggests_the_key(fit, table, caplog):
    fit(dataset=table, num_server_rounds=1)
    assert 'set text-column="the_review"' in caplog.text
    with pytest.raises(FedmooError, match=r'no column to learn from.*text-column="the_review"'):
        fit(dataset=table, drop_columns="Stars")
    with pytest.raises(FedmooError, match='no column "moons"'):
        fit(dataset=table, drop_columns="stars,moons")


def test_words_are_found_in_any_script_and_long_texts_are_cut():
    notes = []
    ids = token_ids(["Ça va, ÇA VA", "很好很", "नमस्ते दुनिया", "x " * 9999], "", notes)
    assert (ids > 0).sum(axis=1).tolist() == [5, 3, 2, MOST_TOKENS] and "1 of 4 texts" in notes[0]
    assert ids[0, 0] == ids[0, 3] and ids[1, 0] == ids[1, 2] != ids[1, 1]


def test_texts_may_span_lines_that_look_like_rows_and_empty_ones_are_told(tmp_path, caplog):
    def texts_of(*texts):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *zip(texts, Y, strict=False)])
        data = load_dataset(str(tmp_path / "a.csv"), options=ReadOptions(text_column="text"))
        return len(data.y_train) + len(data.y_test)

    assert texts_of("Dear Sir\nno", "a, b\nc, d\ne, f\ng, h\ni", "", *TEXTS[:5]) == 8
    assert "1 texts are empty, the first in line 9" in caplog.text
    with pytest.raises(FedmooError, match=r'text-column "text" .* is empty'):
        texts_of(*[""] * 8)


def test_a_plan_tells_the_guess_too():
    plan = fedmoo_app.plan(x=RNG.integers(0, 9, (120, 6)), y=Y, trainable="head")
    assert "input-kind=tokens" in plan["notes"][-1]


def test_an_unknown_token_is_named(fit):
    saved = trained(fit, RNG.integers(0, 9, (120, 6)), input_kind="tokens")[1]
    with pytest.raises(FedmooError, match="all token ids from 0 to 50"):
        saved.predict([0, 1, 2, 3, 4, 50])


def test_a_private_model_takes_a_token_that_the_noise_hid_for_0(fit):
    private = {"privacy": "sample", "epsilon": 50, "num_server_rounds": 1}
    saved = trained(fit, RNG.integers(0, 9, (120, 6)), input_kind="tokens", **private)[1]
    hidden, zero = (saved.probabilities([1, 2, 3, 4, 5, last]) for last in (10**6, 0))
    assert (hidden == zero).all()
