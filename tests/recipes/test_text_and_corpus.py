"""The tokens, the held-out part and the order of `TextData` and `Corpus`."""

import collections
import itertools
import re
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from tiny_transformers import END, byte_tokenizer, sentences, write_jsonl
from toys import trainer

from dtrainer.recipes.causal_lm import CausalLM, TextData
from dtrainer.recipes.hf import corpus_split, document_encoder, documents, token_shards
from dtrainer.recipes.hf.document_encoder import DocumentEncoder
from dtrainer.recipes.hf.mixture import Mixture, Turns
from dtrainer.recipes.pretraining import Corpus


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(token_shards, "SHARD_TOKENS", 300)
    monkeypatch.setattr(token_shards, "_BLOCK_TOKENS", 64)
    monkeypatch.setattr(document_encoder, "BATCH_CHARACTERS", 100)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 30)


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def corpus(tokenizer, tmp_path, sources, **options):
    data = Corpus(tokenizer, sources, **{"sequence_length": 16, "cache_dir": tmp_path / "cache", **options})
    data.prepare_data()
    data.setup()
    return data


def shards_in(tmp_path):
    return token_shards.TokenShards(next(tmp_path.glob("cache/text-*")))


def all_tokens(tmp_path):
    shards = shards_in(tmp_path)
    return shards.read(0, len(shards)).tolist()


def test_an_interrupted_pass_continues_at_its_last_shard(llama, tmp_path, small_shards, monkeypatch):
    texts = [*sentences(150), f"a literal {END}", "\n\n".join(sentences(60, seed=1)) + "\n"]
    write_texts(tmp_path / "part-a.jsonl", [" ", *texts[:-1], None])
    (tmp_path / "part-b.txt").write_bytes(texts[-1].replace("\n", "\r\n").encode("utf-8-sig"))
    source = str(tmp_path / "part-*")
    uninterrupted = corpus(llama, tmp_path / "whole", source)
    add_shard = token_shards.add_shard
    calls = itertools.count(1)

    def add_two_shards(*arguments, **changes):
        if next(calls) % 3 == 0:
            raise KeyboardInterrupt
        add_shard(*arguments, **changes)

    monkeypatch.setattr(token_shards, "add_shard", add_two_shards)
    for _ in range(20):
        try:
            data = corpus(llama, tmp_path, source)
            break
        except KeyboardInterrupt:
            with pytest.raises(ValueError, match="not completely tokenized"):
                all_tokens(tmp_path)
    ids = [[*data.tokenizer.encode(text, split_special_tokens=True), data.tokenizer.eos_token_id] for text in texts]
    assert all_tokens(tmp_path) == list(itertools.chain(*ids))
    assert data.mixture == uninterrupted.mixture and shards_in(tmp_path).index["blank"] == 2
    assert next(calls) > 12


def test_the_bar_of_an_interrupted_pass_continues_where_it_was(llama, tmp_path, small_shards, monkeypatch, capsys):
    size = (tmp_path / "a.txt").write_bytes("\n".join(sentences(200, seed=1)).encode())
    add_shard = token_shards.add_shard

    def add_until_half(folder, index, *arguments, **changes):
        add_shard(folder, index, *arguments, **changes)
        if sum(index["shards"]) > size / 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(token_shards, "add_shard", add_until_half)
        corpus(llama, tmp_path, str(tmp_path / "a.txt"))
    done = sum(len(np.load(shard)) for shard in tmp_path.glob("cache/*/*.npy"))  # A token is a byte.
    capsys.readouterr()
    corpus(llama, tmp_path, str(tmp_path / "a.txt"))
    first, *_, last = map(int, re.findall(r"a\.txt: +(\d+)%", capsys.readouterr().err))
    assert first == pytest.approx(100 * done / size, abs=1) and last == 100


BOOKS = {
    "words": ".\n\n".join(sentences(200)),
    "no spaces": "。\n".join(text.replace(" ", "雨") for text in sentences(200) if len(text) < 25),
}


@pytest.mark.parametrize("book", BOOKS)
@pytest.mark.parametrize("family", ["GPT2Tokenizer", "Qwen2Tokenizer", "metaspace"])
def test_a_document_in_pieces_has_the_tokens_of_the_whole(tmp_path, small_shards, family, book):
    text = BOOKS[book]
    if family == "metaspace":
        core = tokenizers.Tokenizer(tokenizers.models.BPE())
        core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [tokenizers.pre_tokenizers.Metaspace(), tokenizers.pre_tokenizers.Punctuation()]
        )
        core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        core.train_from_iterator([text], tokenizers.trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    else:
        tokenizer = getattr(transformers, family)().train_new_from_iterator([[text]], 400, show_progress=False)
    write_texts(tmp_path / "a.jsonl", [text])
    pieces = list(documents.read_pieces(tmp_path / "a.jsonl", "text"))
    assert max(len(piece.text) for piece in pieces) <= 60
    tokens = np.concatenate(DocumentEncoder(tokenizer).encode(pieces)).tolist()
    assert tokens == [*tokenizer.encode(text), tokenizer.eos_token_id]


def test_a_few_null_documents_are_counted_and_many_are_an_error(llama, tmp_path, capsys):
    def read(texts):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
        data = TextData(llama, str(tmp_path / "a.parquet"), val_share=0)
        data.setup()
        return data.tokenizer.batch_decode(data.train_set)

    assert read(["ab", None, " ", "c"]) == [f"ab{END}", f"c{END}"]
    assert "left out 2 documents that are blank or null" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"Row 2 of .* has null under 'text', like 20 of the file's 40 records"):
        read(["ab", None] * 20)


def test_documents_need_a_token_between_them(tmp_path):
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer().backend_tokenizer).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no eos_token"):
        corpus(str(tmp_path), tmp_path, write_texts(tmp_path / "a.jsonl", sentences(20)))


def test_ids_beyond_16_bits_are_kept():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(2**16)}, "w0"))
    encoder = DocumentEncoder(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    assert encoder.encode([documents.Piece("w65535")])[0].tolist() == [65_535, 65_536]


def test_text_data_holds_out_whole_records_and_added_ones_move_none(llama, tmp_path):
    def split(numbers):
        texts = [f"<{number}>" * 9 for number in numbers]
        data = TextData(llama, write_texts(tmp_path / "a.jsonl", texts), val_share=0.1, max_length=20)
        data.setup()
        return [numbers_in(data, sequences) for sequences in (data.train_set, data.val_set)]

    train, val = split(range(300))
    assert 15 <= len(val) <= 45 and not train & val
    later_train, later_val = split([*range(400, -1, -1), *range(100)])
    assert train <= later_train and val <= later_val and not later_train & later_val


def test_text_data_takes_the_tokenizer_and_the_length_of_the_model(llama, tmp_path):
    (tmp_path / "data").mkdir()
    write_texts(tmp_path / "data/a.jsonl", ["x" * 400])
    val = write_texts(tmp_path / "data/val.jsonl", ["held out"])
    data = TextData(train=str(tmp_path / "data"), val=val)
    trainer(tmp_path / "run").validate(CausalLM(llama), datamodule=data)
    assert [len(sequence) for sequence in data.train_set] == [256, 146]


def numbers_in(data, sequences):
    texts = data.tokenizer.batch_decode([sequence.tolist() for sequence in sequences])
    return {int(number) for text in texts for number in re.findall(r"<(\d+)>", text)}


def trained_and_validated(data):
    """Return the numbers in the documents of two passes over the mixture, and in each validation set."""
    count = 2 * sum(description[1] for description in data.mixture)
    trained = numbers_in(data, [data.train_set[index] for index in range(count)])
    return trained, {name: numbers_in(data, sequences) for name, sequences in data.val_sets.items()}


def numbered(path, numbers):
    return write_texts(path, [f"<{number}>" * 3 for number in numbers])


@pytest.mark.parametrize("val_sequences", [8, 256])
def test_a_corpus_never_validates_on_what_it_has_trained_on(llama, tmp_path, monkeypatch, val_sequences):
    monkeypatch.setattr(corpus_split, "_MAX_HASHES", 60)
    data = corpus(llama, tmp_path, numbered(tmp_path / "a.jsonl", range(400)), val_sequences=val_sequences)
    trained, val = trained_and_validated(data)
    assert 8 <= len(data.val_sets["text"]) <= min(val_sequences, 35)
    assert not trained & val["text"] and len(trained | val["text"]) >= 397

    sources = {
        "more": numbered(tmp_path / "b.jsonl", [*range(500, -1, -1), *range(100)]),
        "overlapping": numbered(tmp_path / "c.jsonl", range(200, 600)),
    }
    later_trained, later_val = trained_and_validated(corpus(llama, tmp_path, sources, val_sequences=val_sequences))
    assert not trained & later_val["more"]
    assert not later_trained & (later_val["more"] | later_val["overlapping"])


def test_the_files_of_a_source_of_weight_0_are_not_trained_on(llama, tmp_path):
    (tmp_path / "data").mkdir()
    numbered(tmp_path / "data/a.jsonl", range(50))
    sources = {"all": str(tmp_path / "data"), "val": numbered(tmp_path / "data/b.jsonl", range(50, 100))}
    trained, _ = trained_and_validated(corpus(llama, tmp_path, sources, weights={"all": 1, "val": 0}))
    assert max(trained) < 50


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_shard_is_named(llama, tmp_path, small_shards, has_checksums):
    source = write_texts(tmp_path / "a.jsonl", sentences(100))
    expected = corpus(llama, tmp_path, source).mixture
    folder = shutil.copytree(shards_in(tmp_path).folder, tmp_path / "copy")
    if not has_checksums:
        (folder / "00002.crc").unlink()
    assert corpus(llama, tmp_path / "good", str(folder)).mixture == expected
    np.save(folder / "00001.npy", np.zeros_like(np.load(folder / "00001.npy")))
    with pytest.raises(ValueError, match=r"copy/00001\.npy is damaged"):
        trained_and_validated(corpus(llama, tmp_path, str(folder)))


def test_one_changed_token_and_a_lost_list_of_held_out_pieces_are_noticed(llama, tmp_path, small_shards):
    source = write_texts(tmp_path / "a.jsonl", sentences(100))
    corpus(llama, tmp_path, source)
    shards = shards_in(tmp_path)
    np.load(shards.folder / "00000.npy", mmap_mode="r+")[130] += 1
    assert len(shards.read(0, 128)) == 128
    with pytest.raises(ValueError, match=r"00000\.npy is damaged"):
        shards.read(120, 11)
    (shards.folder / "held_out.npz").unlink()
    with pytest.raises(ValueError, match=r"Cannot read .*held_out\.npz"):
        corpus(llama, tmp_path, source)


def test_a_mixture_keeps_its_weights_and_uses_all_of_a_source_before_it_repeats():
    sources = [[("web", n) for n in range(1000)], [("code", n) for n in range(7)], [("unused", 0)]]
    mixture = Mixture(sources, Turns([3, 1, 0]), "seed")
    for start in (0, 9_990, 10**12):
        counts = collections.Counter(mixture[index][0] for index in range(start, start + 40))
        assert counts == {"web": 30, "code": 10}
    order = [mixture[index] for index in range(2000)]
    web, code = ([number for name, number in order if name == wanted] for wanted in ("web", "code"))
    assert sorted(web[:1000]) == list(range(1000)) and web[:500] != web[1000:]
    assert sorted(code[:7]) == sorted(code[7:14]) == list(range(7))
    assert web[:6] == [615, 612, 5, 872, 794, 770], "Stored runs continue this order."


def test_every_source_stays_close_to_its_share_and_counts_its_turns():
    weights = [0.5, 0.21, 0.2, 0.05, 0.039, 0.001]
    turns = Turns(weights)
    counts = [0] * len(weights)
    for index in range(3000):
        source, turn = turns(index)
        assert turn == counts[source]
        counts[source] += 1
        assert counts == pytest.approx([(index + 1) * weight for weight in weights], abs=1.5)
    order = [turns(index)[0] for index in range(12)]
    assert order == [0, 2, 0, 1, 0, 3, 0, 1, 0, 2, 0, 1], "Stored runs continue this order."


def test_tiny_weights_are_exact_and_interleaved():
    turns = Turns([0.9997, *[1e-6] * 300])
    others = {index: turns(index)[0] for index in range(100_000) if turns(index)[0]}
    assert len(others) == len(set(others.values())) == 30
    assert min(np.diff(list(others))) > 3000


def test_text_data_tokenizes_once_unless_its_cache_is_damaged(llama, tmp_path, monkeypatch):
    def launch():
        data = TextData(llama, source, val_share=0, cache_dir=tmp_path / "cache")
        data.prepare_data()
        data.setup()
        return [data.tokenizer.decode(each) for each in data.train_set]

    texts, passes, encode = sentences(30), [], DocumentEncoder.encode
    source = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    monkeypatch.setattr(DocumentEncoder, "encode", lambda *arguments: passes.append(1) or encode(*arguments))
    assert launch() == launch() == [text + END for text in texts] and len(passes) == 1
    (file,) = (tmp_path / "cache").glob("*/*.npz")
    damaged = bytearray(file.read_bytes())
    damaged[400] ^= 1
    file.write_bytes(damaged)
    assert launch() == [text + END for text in texts] and len(passes) == 2
