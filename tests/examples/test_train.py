"""examples/train.py, run as a script."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
TINY = ("--context", 32, "--batch", 16)

# Knowing only how often each byte occurs in the default text gives a loss of about 3.25.
BYTE_FREQUENCY_LOSS = 3.1


@pytest.fixture
def train(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def on_cpu(monkeypatch, one_thread):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def losses(out):
    """`[printed steps, 2]`: Headlong's, then PyTorch's."""
    return torch.tensor([[float(loss) for loss in row] for row in re.findall(r"^ *\d+ +(\S+) +(\S+)$", out, re.M)])


def largest_gap(out):
    return float(re.search(r"^Largest gap.*: (\S+)$", out, re.M)[1])


@pytest.mark.only_on("cpu")
def test_the_loss_falls_and_follows_pytorch_in_fp32(backend, on_cpu, train):
    out = train("--steps", 80, *TINY)
    assert losses(out).shape == (5, 2)
    assert losses(out)[0, 0] > 5
    assert losses(out)[-3:, 0].mean() < BYTE_FREQUENCY_LOSS
    assert largest_gap(out) < 1e-3
    assert "back end: torch" in out
    assert backend.runs.count("backward") == 80 * 2


@pytest.mark.only_on("cuda")
def test_the_loss_falls_and_follows_pytorch_in_bf16(backend, train):
    out = train()
    print(out)
    ours, theirs = losses(out).T
    assert ours[0] > 5
    assert ours[-3:].mean() < BYTE_FREQUENCY_LOSS - 0.5
    assert (ours - theirs).abs().mean() < 0.02
    assert largest_gap(out) < 0.1
    assert "back end: cuda" in out
    assert backend.runs.count("backward") == 300 * 4


def test_a_file_with_a_bom_and_crlf_reads_like_a_clean_one(on_cpu, train, tmp_path):
    text = "Déjà vu, encore.\n\n" * 9
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (train(tmp_path / name, tmp_path / name, "--steps", 2, *TINY) for name in ("clean", "saved"))
    assert saved.startswith(f"{2 * len(text.encode()) + 1} bytes")
    assert losses(saved).shape == (2, 2)
    assert torch.equal(losses(saved), losses(clean))


def test_the_shortest_text(on_cpu, train, tmp_path):
    (tmp_path / "text").write_text("x" * 33)
    assert losses(train(tmp_path / "text", "--steps", 1, *TINY)).shape == (1, 2)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "book.txt': No such file"),
        (b"", "book.txt' holds no text"),
        (b"\r\n" * 99, "book.txt' holds no text"),
        (b"\xff" * 99, "book.txt': it is not UTF-8"),
        (b"x" * 32, "too short: it has 32 bytes"),
    ],
)
def test_a_bad_file_gets_one_line(on_cpu, train, tmp_path, content, words):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=words) as refusal:
        train(tmp_path / "book.txt", *TINY)
    assert "\n" not in refusal.value.code


@pytest.mark.parametrize("option", ["--steps", "--context", "--batch"])
def test_a_size_of_zero_is_refused(on_cpu, train, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        train(option, 0)
    assert "at least 1" in capsys.readouterr().err
