import csv
import io
import json
import re
import shutil
from argparse import ArgumentParser
from pathlib import Path

import pytest
import sentiment
import torch
from common import files, models, training
from common.command import InputError
from common.reviews import Review
from common.saved import Sentiment
from common.text import Batch, Vocabulary, pad
from torch.testing import assert_close

FIXTURE = Path(__file__).parents[1] / "data" / "sentiment-v1.pt"
every_model = pytest.mark.parametrize("name", models.SENTIMENT_MODELS)


def run(*arguments):
    sentiment.main([str(argument) for argument in arguments])


def options(*arguments):
    parser = ArgumentParser()
    sentiment.add_train_options(parser)
    return parser.parse_args([str(argument) for argument in arguments])


def rows():
    return [torch.randint(2, 20, (length,)) for length in (4, 9, 1)]


@pytest.mark.slow
@every_model
def test_train_predict_export(name, easy_csv, tmp_path, capsys):
    from common import export

    path = tmp_path / "model.pt"
    small = "--quick", "--batch", 8, "--rate", 0.02, "--orthogonal"
    run("train", "--model", name, "--data", easy_csv, "--output", path, *small)
    assert float(re.search(r"Held out: accuracy (.*?)%", capsys.readouterr().out)[1]) >= 90

    texts = ["so very dull and awful", "superb, MOVING and delightful, I thought"]
    run("predict", path, *texts)
    assert capsys.readouterr().out.split()[::2] == ["bad", "good"]

    run("export", path, "--quick")
    accuracies = re.findall(r"accuracy (.*?)%.* reviews/s", capsys.readouterr().out)
    scripts = hasattr(torch.jit, "script") * (1 if name == "lswm" else 2)
    assert len(accuracies) == 4 + scripts
    assert min(map(float, accuracies)) >= 90
    trained = Sentiment.load(path)
    words = json.loads((tmp_path / "model.vocabulary.json").read_text())["words"]
    assert trained.vocabulary.encode("dull").item() == words.index("dull") + 2
    inputs = pad([trained.vocabulary.encode(text) for text in [*texts, "plot"]])
    for file in ["model.onnx"] + ["model.torchscript"] * hasattr(torch.jit, "script"):
        assert_close(export.load(tmp_path / file)(*inputs), trained.model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "peer"), [("lswm", "eager loop"), ("bilstm", "torch.nn, packed")])
def test_time(name, peer, easy_csv, capsys):
    run("time", "--model", name, "--data", easy_csv, "--quick")
    assert re.search(rf"rnnfuse .* 1\.0x\n{peer} .*x\n", capsys.readouterr().out)


@every_model
def test_padding_changes_nothing(name):
    torch.manual_seed(0)
    model, given = models.sentiment_model(name, 20, 6, 3).eval(), rows()
    alone = torch.cat([model(*pad([row])) for row in given])
    assert_close(model(*pad(given)), alone)
    if name != "lswm":
        assert_close(models.in_torch_nn(model)(*pad(given)), alone)


@pytest.mark.parametrize(
    ("name", "key"), [("lswm", "W_q.weight"), ("gru", "layer.rnn.weight_hh_l0")]
)
def test_orthogonal(name, key):
    model = models.sentiment_model(name, 20, 6, 2)
    models.make_orthogonal(model)
    for gate in model.encoder.get_parameter(key).split(6):
        assert_close(gate @ gate.T, torch.eye(6))


def test_score():
    guesses, truths = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 0])
    batches = [Batch(guesses[part], None, truths[part]) for part in (slice(4), slice(4, 5))]
    score = training.evaluate(lambda tokens, _: torch.eye(3)[tokens], batches, "cpu")
    assert score.accuracy == 0.6
    assert score.f1 == pytest.approx((2 / 3 + 1 / 2) / 2)


def test_no_review_is_in_two_splits(easy_csv, tmp_path):
    twice = tmp_path / "twice.csv"
    twice.write_bytes(2 * easy_csv.read_bytes())
    _, *splits = sentiment.read_splits(options("--data", twice))
    assert [len(part) for part in splits] == [240, 30, 30]
    assert len(set().union(*splits)) == 300


@pytest.mark.slow
def test_stops_on_validation_and_tests_the_best_epoch_once(easy_csv, tmp_path, monkeypatch):
    accuracies, calls = iter([0.6, 0.8, 0.7, 0.8, 0.0]), []

    def evaluate(model, batches, device):
        calls.append((next(batches).tokens.tolist(), model.head.bias.tolist()))
        return training.Score(0.0, next(accuracies), 0.0)

    monkeypatch.setattr(sentiment, "evaluate", evaluate)
    run("train", "--data", easy_csv, "--width", 8, "--epochs", 9, "--output", tmp_path / "m.pt")
    texts, weights = zip(*calls, strict=True)
    assert [each == texts[0] for each in texts] == [True] * 4 + [False]
    saved = Sentiment.load(tmp_path / "m.pt")
    assert saved.model.head.bias.tolist() == weights[4] == weights[1] != weights[3]
    with (tmp_path / "m.held-out.csv").open(encoding="utf-8") as file:
        held_out = [saved.vocabulary.encode(row["text"]).tolist() for row in csv.DictReader(file)]
    assert sorted(held_out) == sorted([token for token in row if token] for row in texts[4])


def test_the_data_is_never_overwritten(easy_csv, tmp_path):
    data = shutil.copy(easy_csv, tmp_path / "m.held-out.csv")
    with pytest.raises(InputError, match="would overwrite"):
        run("train", "--data", data, "--output", tmp_path / "m.pt")


def test_a_version_1_file_still_predicts(monkeypatch, capsys):
    assert torch.load(FIXTURE, weights_only=True)["version"] == 1
    monkeypatch.setattr("sys.stdin", io.StringIO("The plot was dull.\nA moving film!\n"))
    run("predict", FIXTURE)
    words = capsys.readouterr().out.split()
    assert words[::2] == ["bad", "good"]
    assert list(map(float, words[1::2])) == pytest.approx([0.974, 0.862], abs=2e-3)


def test_a_version_1_file_keeps_its_tokeniser(tmp_path):
    """It was trained on Hindi, so its words are the pieces between the vowel signs."""
    old = Sentiment.load(FIXTURE.with_name("sentiment-v1-hindi.pt"))
    old.save(tmp_path / "again.pt")
    for model in (old, Sentiment.load(tmp_path / "again.pt")):
        labels, chances = zip(*model.predict(["दिल", "दाल", "बहुत बुरी कहानी"]), strict=True)
        assert labels == ("good", "good", "bad")
        assert chances == pytest.approx([0.9562, 0.9562, 0.9429], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lswm", [0.9703, 0.8984, 0.9765, 0.9266]),
        ("gru", [0.9155, 0.9454, 0.9124, 0.9412]),
        ("bilstm", [0.9566, 0.9150, 0.9524, 0.9212]),
        ("bilstm-conv", [0.9999, 0.9978, 0.8999, 0.9001]),
    ],
)
def test_a_version_2_file_still_predicts(name, expected):
    path = FIXTURE.with_name(f"sentiment-v2-{name}.pt")
    assert torch.load(path, weights_only=True)["version"] == 2
    texts = ["A moving film!", "The plot was dull.", "दिल", "दाल"]
    labels, chances = zip(*Sentiment.load(path).predict(texts), strict=True)
    assert labels == ("good", "bad", "good", "bad")
    assert chances == pytest.approx(expected, abs=1e-4)


def test_a_new_file_tells_words_apart_by_their_marks(tmp_path):
    vocabulary = Vocabulary.most_common([Review("दिल दाल", "")], 9, 9)
    Sentiment.new("gru", 4, vocabulary, ["a", "b"]).save(tmp_path / "m.pt")
    assert Sentiment.load(tmp_path / "m.pt").vocabulary.encode("दाल दिल").tolist() == [3, 2]


@pytest.mark.parametrize("name", ["runs/lswm-quick.pt", "runs/lswm-quick.held-out.csv"])
def test_training_replaces_a_file_only_when_asked(name, easy_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path(name).write_bytes(b"earlier")
    with pytest.raises(InputError, match=f"{name} exists.*--overwrite"):
        run("train", "--data", easy_csv, "--quick")
    assert {file: file.read_bytes() for file in Path("runs").iterdir()} == {Path(name): b"earlier"}
    run("train", "--data", easy_csv, "--quick", "--overwrite")
    assert Path(name).read_bytes() != b"earlier"


def test_two_runs_for_one_name_keep_both_models(easy_csv, tmp_path, monkeypatch, capsys):
    path = tmp_path / "m.pt"
    monkeypatch.setattr(sentiment, "fit", lambda *_: shutil.copy(FIXTURE, path))
    run("train", "--data", easy_csv, "--quick", "--output", path)
    assert f"Saved {tmp_path / 'm-2.pt'}" in capsys.readouterr().out
    assert {file.name for file in tmp_path.iterdir()} == {"m.pt", "m-2.pt", "m-2.held-out.csv"}
    assert path.read_bytes() == FIXTURE.read_bytes()
    assert Sentiment.load(tmp_path / "m-2.pt").labels == ["bad", "good"]


def test_a_failed_save_frees_its_name(tmp_path):
    with pytest.raises(KeyboardInterrupt), files.Output(tmp_path / "m.pt", [], False).claimed():
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_export_keeps_an_earlier_export(tmp_path):
    (tmp_path / "m.int8.onnx").write_bytes(b"earlier")
    with pytest.raises(InputError, match=r"m\.int8\.onnx exists"):
        run("export", shutil.copy(FIXTURE, tmp_path / "m.pt"))


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "model.pt"
    for content in (b"", b"text,label\n", FIXTURE.read_bytes()[:-100]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            Sentiment.load(path)
    torch.save(torch.load(FIXTURE) | {"version": 3}, path)
    with pytest.raises(InputError, match="version 3"):
        Sentiment.load(path)


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def half_save(_, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    path = shutil.copy(FIXTURE, tmp_path / "model.pt")
    monkeypatch.setattr(torch, "save", half_save)
    with pytest.raises(KeyboardInterrupt):
        Sentiment.load(path).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == FIXTURE.read_bytes()
