"""Peak memory of `train --lora` on a checkpoint of NLLB-600M's shape, with random weights.

    python -m benchmarks.lora_memory [--steps 2] [--resume] [--folder DIR]

The whole command is measured: the import, new tokens, steps, validations and saves. It needs
torch and transformers, and 10 GB of disk.
"""

import argparse
import itertools
import multiprocessing
import string
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.corpus_scale import TRAIN, run

NLLB = {
    **{"vocab_size": 256_206, "d_model": 1024, "max_position_embeddings": 1024},
    **{f"{stack}_layers": 12 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 16 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 4096 for stack in ("encoder", "decoder")},
    **{"scale_embedding": True, "decoder_start_token_id": 2},
}
PIECES = 256_001  # NLLB's language codes and <mask> follow
PAIRS, WORDS = 2000, 8


def write_checkpoint(folder: Path) -> None:
    """Its pieces are runs of up to four letters, each merged from a shorter one."""
    import transformers

    letters = "▁" + string.ascii_lowercase
    runs = (it for size in range(4) for it in itertools.product(letters, *[letters[1:]] * size))
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *itertools.islice(map("".join, runs), PIECES - 4)]
    merges = [(piece[:-1], piece[-1]) for piece in pieces[4:] if len(piece) > 1]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    transformers.NllbTokenizer(vocab=vocabulary, merges=merges).save_pretrained(folder)
    config = transformers.M2M100Config(**NLLB)
    transformers.M2M100ForConditionalGeneration(config).save_pretrained(folder)


def write_pairs(path: Path) -> None:
    """The targets have letters that the vocabulary lacks."""
    rng = np.random.default_rng(0)

    def sentence(letters: str) -> str:
        return " ".join(map("".join, rng.choice([*letters], (WORDS, 3))))

    lines = (f"{sentence('abcdefghij')}\t{sentence('abcdefghëö')}\n" for _ in range(PAIRS))
    path.write_text("".join(lines), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--resume", action="store_true", help="then take one more step")
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here, for the next time")
    given = parser.parse_args()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        base, pairs = given.folder or scratch / "base", scratch / "pairs.tsv"
        if not base.exists():
            # In a process of its own: a child's peak counts what its parent held when it began.
            with multiprocessing.get_context("spawn").Pool(1) as process:
                process.apply(write_checkpoint, [base])
        write_pairs(pairs)
        command: list[str | Path] = [TRAIN, "--out", scratch / "run", "--steps"]
        start = ["--init-from", base, "--data", pairs, "--languages", "eng_Latn:bzd_Latn"]
        print("train:", run([*command, str(given.steps), "--lora", "16", *start], scratch))
        if given.resume:
            print("resume:", run([*command, str(given.steps + 1), "--resume"], scratch))


if __name__ == "__main__":
    main()
