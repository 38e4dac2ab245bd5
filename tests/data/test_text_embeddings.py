"""`item_text`, with a tiny encoder that looks up one vector per token."""

import json
import shutil
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from helpers import sample_normal

import jaxrec
from jaxrec.data.embeddings.cache import embed_texts
from jaxrec.data.embeddings.encoder import SentenceEncoder

WORDS = ["[UNK]", "red", "blue", "hat", "shoe", "big"]
TOKEN_VECTORS = sample_normal(len(WORDS), 4)
EVENTS = pd.DataFrame({"user": [1, 1, 2, 2], "item": [1, 2, 3, 1]})
TITLES = {1: {"title": "red hat"}, 2: {"title": "blue hat"}, 3: {"title": "red shoe"}}


def write_encoder(directory, token_vectors=TOKEN_VECTORS):
    (directory / "onnx").mkdir(parents=True, exist_ok=True)
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 14]>
        encoder (int64[B, L] input_ids, int64[B, L] attention_mask) => (float[B, L, 4] last_hidden_state) {
            last_hidden_state = Gather(table, input_ids)
        }""")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(token_vectors, "table"))
    onnx.save(graph, directory / "onnx/model.onnx")
    model = {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: i for i, word in enumerate(WORDS)}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def encoder(tmp_path):
    return write_encoder(tmp_path / "encoder")


@pytest.fixture
def encoded_texts(monkeypatch):
    """The texts that reach an encoder."""
    texts, encode_texts = [], SentenceEncoder.encode_texts
    monkeypatch.setattr(
        SentenceEncoder, "encode_texts", lambda self, x: texts.extend(x) or encode_texts(self, x)
    )
    return texts


def compute_expected(text, pool=lambda tokens: tokens.mean(axis=0)):
    vector = pool(TOKEN_VECTORS[[WORDS.index(word) for word in text.split()]])
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("file", "config", "pool"),
    [
        ("other.json", {}, lambda x: x.mean(axis=0)),
        (
            "1_Pooling/config.json",
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
            lambda x: x[0],
        ),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, lambda x: x.max(axis=0)),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ("sentence_bert_config.json", {"max_seq_length": 3}, lambda x: x[:3].mean(axis=0)),
        ("tokenizer_config.json", {"model_max_length": 3}, lambda x: x[:3].mean(axis=0)),
        ("tokenizer_config.json", {"model_max_length": 10**30}, lambda x: x.mean(axis=0)),
    ],
)
def test_encoder_follows_its_configuration_and_ignores_padding(encoder, file, config, pool):
    (encoder / file).parent.mkdir(exist_ok=True)
    (encoder / file).write_text(json.dumps(config))
    texts = ["red hat", "big big blue shoe hat", "red hat"]
    expected = [compute_expected(text, pool) for text in texts]
    np.testing.assert_allclose(embed_texts(texts, str(encoder)), expected, atol=1e-6)


def test_cache_is_per_text_and_per_encoder_content(encoder, encoded_texts):
    first = embed_texts(["red", "blue"], str(encoder))
    np.testing.assert_array_equal(embed_texts(["hat", "red", "blue"], str(encoder))[1:], first)
    assert sorted(encoded_texts) == ["blue", "hat", "red"]
    write_encoder(encoder, -TOKEN_VECTORS)
    np.testing.assert_array_equal(embed_texts(["red", "blue"], str(encoder)), -first)


def test_damaged_cache_is_ignored(encoder, cache_directory, caplog):
    expected = embed_texts(["red"], str(encoder))
    next(cache_directory.rglob("*.sqlite")).write_text("damaged" * 100)
    np.testing.assert_array_equal(embed_texts(["red"], str(encoder)), expected)
    assert "not cached" in caplog.text


def test_text_columns_are_joined_and_other_columns_stay_features(encoder, caplog):
    table = pd.DataFrame(
        {
            "item": [1, 2, 3, 4],
            "Title": ["red  hat", None, " ", "shoe"],
            "tags": [["big"], ["blue", "big"], [], []],
        }
    ).assign(brand=["a", "a", "b", None])
    data = jaxrec.read(EVENTS, item_features=table, item_text="title,3", text_model=encoder)
    features = data.item_features.lookup_features(data.items)
    expected = [*map(compute_expected, ["red hat big", "blue big"]), np.zeros(4), compute_expected("shoe")]
    np.testing.assert_allclose(features.vectors["text"], expected, atol=1e-6)
    assert features.fields == {"brand": "category", "title": "text", "tags": "text"}
    assert "1 of the 3 items have no text" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"item_text": "titel"}, "Did you mean 'title'"),
        ({"item_features": None}, "Pass the table as `item_features=`"),
        ({"item_text": ()}, "nothing to embed"),
        ({"item_features": {1: {"title": " "}, 2: {"title": None}}}, "No item has text"),
        ({"text_model": "/no/such/directory"}, "is not a directory, and cannot be downloaded"),
    ],
)
def test_invalid_arguments_raise(encoder, arguments, message):
    with pytest.raises(jaxrec.InputError, match=message):
        jaxrec.read(
            EVENTS, **{"item_features": TITLES, "item_text": "title", "text_model": encoder} | arguments
        )


def test_unusable_encoders_raise(encoder, monkeypatch):
    (encoder / "onnx/model.onnx").write_text("damaged")
    with pytest.raises(jaxrec.InputError, match="is not a usable sentence encoder"):
        embed_texts(["red"], str(encoder))
    (encoder / "onnx/model.onnx").unlink()
    with pytest.raises(jaxrec.InputError, match="Pass an ONNX export"):
        embed_texts(["red"], str(encoder))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(jaxrec.InputError, match="cannot be downloaded"):
        embed_texts(["red"], "jaxrec/not-in-the-cache")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(jaxrec.InputError, match=r"needs onnxruntime.*\[text\]"):
        embed_texts(["red"], str(encoder))


def test_commands_embed_new_items_and_serve_without_the_encoder(run_cli, encoder, write_file, monkeypatch):
    rows = [
        f"{item},{WORDS[1 + i % 5]} {WORDS[1 + i // 5 % 5]}"
        for i, item in enumerate(jaxrec.read("log.csv").items.ids)
    ]
    write_file("\n".join(["item,title", *rows]), "items.csv")
    write_file("item,title\nnew,big red hat\nuntitled,\n", "new.csv")
    write_file(
        "user,item,time\n" + "".join(f"u{i // 4},new,{1_800_000_000 + i}\n" for i in range(40)), "later.csv"
    )
    run_cli(
        "train log.csv --model icd --epochs 1 --set dim=4 --item-features items.csv --item-text title",
        "--text-model",
        "encoder",
        "--out",
        "m",
    )
    request = "recommend m --history", rows[0].split(",")[0], "--allow", "new,untitled"
    output = run_cli(*request, "--item-features", "new.csv")
    assert "new" in output and "untitled" not in output
    run_cli("train later.csv --from m --item-features new.csv --epochs 1 --split none --out n")
    updated = jaxrec.load("n").contents.histories
    assert updated.item_features.has_features(updated.items).all()

    shutil.move(encoder, "moved")
    assert "new" in run_cli(*request, "--item-features", "new.csv", "--text-model", "moved")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert jaxrec.load("n").recommend(["new"], k=3).source == "icd"
    run_cli("evaluate m log.csv")


def test_default_encoder_places_related_titles_together():
    titles = ["Red nail polish", "Crimson lacquer for fingernails", "Cordless electric drill"]
    table = pd.DataFrame({"item": [1, 2, 3], "title": titles})
    vectors = jaxrec.read(EVENTS, item_features=table, item_text="title").item_features.features.vectors[
        "text"
    ]
    assert vectors[0] @ vectors[1] > 0.3 + vectors[0] @ vectors[2]
