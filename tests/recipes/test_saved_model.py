"""`pretrained/` and `dtrainer export`, opened with transformers and peft alone."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from tiny_transformers import CHAT_ML, END, SIZES, START, byte_tokenizer, write_jsonl
from toys import trainer
from tuned_chats import chats, load, save_model, score, tune

import dtrainer as dt
from dtrainer.launch import main
from dtrainer.recipes.causal_lm import CausalLM, ChatData
from dtrainer.recipes.hf import hub_weights
from dtrainer.recipes.pretraining import Corpus, LanguageModel
from dtrainer.recipes.transformers_model import TransformersModel


def export(*arguments):
    return main(["export", *map(str, arguments)])


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def save_tokenizer(folder, *new_tokens):
    """Write a tokenizer whose template has these new tokens before each answer."""
    tokenizer = byte_tokenizer(CHAT_ML.replace("{% for", "".join(new_tokens) + "{% for"))
    tokenizer.add_tokens(list(new_tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


# The folder


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_neox"])
def test_an_export_is_what_transformers_saves_and_needs_nothing_but_the_checkpoint(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(hub_weights, "_MAX_FILE_BYTES", 1)
    base = save_model(tmp_path / "base", kind, tie_word_embeddings=kind == "llama")
    byte_tokenizer("Be brief. " + CHAT_ML).save_pretrained(tmp_path / "tokenizer")
    val_loss = tune(tmp_path, base, tokenizer=tmp_path / "tokenizer")
    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "tokenizer")
    assert export(tmp_path / "run") == export(tmp_path / "run") == 0
    exported, saved = tmp_path / "run/model", tmp_path / "run/pretrained"
    torch.testing.assert_close(tensors_in(exported), tensors_in(saved), rtol=0, atol=0)
    assert score(load(exported), exported) == pytest.approx(val_loss)
    for name in ("config.json", "generation_config.json", "chat_template.jinja"):
        assert (exported / name).read_text() == (saved / name).read_text()
    assert (saved / "chat_template.jinja").read_text().startswith("Be brief.")


@pytest.mark.slow
def test_fsdp_saves_the_hubs_names_and_generation_options_that_transformers_would_refuse(tmp_path, two_ranks):
    base = save_model(tmp_path / "base", "mixtral")
    options = {"eos_token_id": [2, 256], "do_sample": False, "temperature": 0.9}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(options))
    tune(tmp_path, base, "alone")
    val_loss, _ = two_ranks.run(lambda: tune(tmp_path, base, settings={"parallel": dt.FSDP()}))
    assert export(tmp_path / "run") == 0
    for folder in (tmp_path / "run/pretrained", tmp_path / "run/model"):
        assert tensors_in(folder).keys() == tensors_in(tmp_path / "base").keys()
        assert score(load(folder), folder) == pytest.approx(val_loss)
    for folder in ("alone/pretrained", "run/pretrained", "run/model"):
        assert options.items() <= json.loads((tmp_path / folder / "generation_config.json").read_text()).items()


@pytest.mark.parametrize("rank", [None, 2])
def test_an_export_has_the_averages_or_the_trained_weights(llama, tmp_path, rank):
    averaged = tune(tmp_path, llama, lora_rank=rank, settings={"callbacks": [dt.EMA(0.5)]})
    trained = tune(tmp_path, llama, "plain", lora_rank=rank)
    assert averaged != pytest.approx(trained)
    for flags, expected in (([], averaged), (["--no-ema"], trained)):
        assert export(tmp_path / "run", "-o", tmp_path / "out", *flags) == 0
        assert score(load(tmp_path / "out"), llama) == pytest.approx(expected)


def test_an_export_leaves_the_best_checkpoint_of_a_removed_callback(llama, tmp_path):
    first = tune(tmp_path, llama, settings={"callbacks": [dt.KeepBest("val_loss")]})
    last = tune(tmp_path, llama, settings={"max_epochs": 3})
    for source, expected in (("run", last), ("run/checkpoints/step-00000002.pt", first)):
        assert export(tmp_path / source, "-o", tmp_path / "run/model") == 0
        assert score(load(tmp_path / "run/model"), llama) == pytest.approx(expected)


@pytest.mark.parametrize(("rank", "flags"), [(None, []), (2, []), (2, ["--merge"])])
def test_an_export_never_replaces_the_runs_base(llama, tmp_path, capsys, rank, flags):
    tune(tmp_path, llama, "first")
    base = tmp_path / "first/pretrained"  # The recipe wrote it, so it could be replaced otherwise.
    tune(tmp_path, base, lora_rank=rank)
    before = tensors_in(base)
    (tmp_path / "link").symlink_to(tmp_path / "first")
    assert export(tmp_path / "run", "-o", tmp_path / "link/pretrained", *flags) == 2
    assert "the model that the run starts from" in capsys.readouterr().err
    torch.testing.assert_close(tensors_in(base), before, rtol=0, atol=0)


def test_a_run_never_replaces_the_base_of_its_adapter(llama, tmp_path):
    tune(tmp_path, llama, "first")
    shutil.copytree(tmp_path / "first/pretrained", tmp_path / "run/pretrained")
    with pytest.raises(ValueError, match="Choose another run_dir"):
        tune(tmp_path, tmp_path / "run/pretrained", lora_rank=2)


def test_a_restart_does_not_save_an_adapter_that_is_its_own_base(llama, tmp_path):
    tune(tmp_path, llama)
    with pytest.raises(ValueError, match="Choose another run_dir"):
        tune(tmp_path, tmp_path / "run/pretrained", settings={"resume": "restart"}, lora_rank=2)


def test_a_file_that_only_has_an_exports_metadata_is_kept(llama, tmp_path):
    tune(tmp_path, llama)
    path = dt.export_weights(tmp_path / "run", tmp_path / "mine.safetensors")
    dt.export_weights(tmp_path / "run", path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    halved = {name: tensor / 2 for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(halved, path, metadata)
    with pytest.raises(ValueError, match="export did not write it"):
        dt.export_weights(tmp_path / "run", path)


# The tokenizer


def generated(net, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(net.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :])


@pytest.mark.parametrize("rank", [None, 4])
def test_a_base_model_learns_to_stop_at_a_token_that_it_never_saw(tmp_path, rank):
    """The tokenizer's own end token is another one, and in the base the end of a turn has the row of another token."""
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "~"
    net = load(base := save_model(tmp_path / "base", tokenizer=tokenizer, initializer_range=0.5))
    with torch.no_grad():
        net.lm_head.weight[256] = net.lm_head.weight[0]
    net.save_pretrained(base)
    chats(tmp_path, base, [("hi", "yo")])
    tune(tmp_path, base, lora_rank=rank, lr=3e-2, settings={"max_epochs": 40, "checkpoint_every": None})
    assert export(tmp_path / "run", "-o", tmp_path / "out", *["--merge"] * bool(rank)) == 0
    assert generated(load(tmp_path / "out"), tmp_path / "out") == "yo" + END
    assert load(tmp_path / "out").config.eos_token_id == tokenizer.eos_token_id


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize(("kind", "is_tied"), [("llama", True), ("llama", False), ("phi", False)])
def test_new_tokens_are_trained_resumed_and_saved(tmp_path, kind, is_tied, rank):
    base = save_model(tmp_path / "base", kind, tie_word_embeddings=is_tied)
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "<a>", "<b>")
    whole = tune(tmp_path, base, "whole", tokenizer, {"max_epochs": 2}, lora_rank=rank)
    tune(tmp_path, base, "run", tokenizer, lora_rank=rank)
    assert tune(tmp_path, base, "run", tokenizer, {"max_epochs": 2}, lora_rank=rank) == whole

    assert export(tmp_path / "run") == export(tmp_path / "run", "-o", tmp_path / "out", *["--merge"] * bool(rank)) == 0
    net = load(tmp_path / "out")
    assert score(net, tmp_path / "out") == pytest.approx(whole)
    assert len(rows := net.get_input_embeddings().weight) == 260 and not torch.allclose(rows[258], rows[259])
    for name in ("pretrained", "adapter") if rank else ():
        folder = tmp_path / "run" / name
        assert score(peft.AutoPeftModelForCausalLM.from_pretrained(folder), folder) == pytest.approx(whole)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("is_tied", [False, True])
def test_new_tokens_work_for_a_deferred_model_under_fsdp(tmp_path, two_ranks, is_tied, rank):
    base = save_model(tmp_path / "base", hidden_size=64, tie_word_embeddings=is_tied)
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "<a>")
    alone = tune(tmp_path, base, "alone", tokenizer, {"global_batch_size": 4, "max_epochs": 2}, lora_rank=rank)

    def fit():
        torch.manual_seed(0)
        with dt.defer_init():
            model = CausalLM(base, lr=1e-2, schedule="constant", lora_rank=rank)
        run = trainer(tmp_path / "run", max_epochs=2, parallel=dt.FSDP())
        run.validate(model, datamodule=chats(tmp_path, tokenizer))  # The second call finds the model sharded.
        run.fit(model, datamodule=chats(tmp_path, tokenizer))

    two_ranks.run(fit)
    auto_class = peft.AutoPeftModelForCausalLM if rank else transformers.AutoModelForCausalLM
    assert score(auto_class.from_pretrained(tmp_path / "run/pretrained"), tokenizer) == pytest.approx(alone, 1e-4)


@pytest.mark.parametrize("rank", [None, 2])
def test_a_model_that_was_just_built_saves_a_checkpoint_with_the_runs_tokens_and_template(llama, tmp_path, rank):
    val_loss = tune(tmp_path, llama, tokenizer=save_tokenizer(tmp_path / "tokenizer", "<a>"), lora_rank=rank)
    CausalLM(llama, lora_rank=rank).save_pretrained(out := tmp_path / "out", checkpoint=tmp_path / "run")
    auto_class = peft.AutoPeftModelForCausalLM if rank else transformers.AutoModelForCausalLM
    assert score(auto_class.from_pretrained(out), out) == pytest.approx(val_loss)
    assert {path.name for path in out.iterdir()} == {path.name for path in tmp_path.glob("run/pretrained/[!.]*")}


def test_an_adapter_is_not_saved_without_some_of_the_checkpoints_layers(llama, tmp_path):
    tune(tmp_path, llama, lora_rank=2)
    with pytest.raises(ValueError, match="which this model's adapter lacks"):
        CausalLM(llama, lora_rank=2, lora_targets=["q_proj"]).save_pretrained(tmp_path / "out", tmp_path / "run")


def test_another_models_template_adds_its_tokens_to_the_models_given_tokenizer(llama, tmp_path):
    path = chats(tmp_path, llama).train
    template = str(save_tokenizer(tmp_path / "other", "<a>"))
    run = trainer(tmp_path / "run", max_epochs=1)
    data = ChatData(train=path, val=path, chat_template=template, cache_dir=tmp_path / "cache")
    run.fit(CausalLM(llama, tokenizer=llama), datamodule=data)
    assert score(load(folder := tmp_path / "run/pretrained"), folder) == pytest.approx(run.metrics["val_loss"])
    assert load(folder).config.vocab_size == 259


def test_evaluating_on_other_data_leaves_the_template_that_was_trained_with(llama, tmp_path):
    run = trainer(tmp_path / "run", max_epochs=1)
    run.fit(model := CausalLM(llama), datamodule=chats(tmp_path, save_tokenizer(tmp_path / "tokenizer", "<a>")))
    val_loss = run.metrics["val_loss"]
    run.validate(model, datamodule=chats(tmp_path, llama))
    model.save_pretrained(tmp_path / "out")
    assert score(load(tmp_path / "out"), tmp_path / "out") == pytest.approx(val_loss)


def test_tokenizers_that_disagree_are_refused(llama, tmp_path):
    model = CausalLM(llama, tokenizer=llama)
    with pytest.raises(ValueError, match="their vocabularies differ"):
        trainer(tmp_path / "run").validate(model, datamodule=chats(tmp_path, save_tokenizer(tmp_path / "more", "<a>")))

    vocabulary = {token: (number + 1) % 258 for token, number in byte_tokenizer().get_vocab().items()}
    special = {"eos_token": END, "unk_token": END, "bos_token": START}
    transformers.GPT2Tokenizer(vocabulary, [], chat_template=CHAT_ML, **special).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="other ids for ordinary tokens"):
        tune(tmp_path, llama, tokenizer=tmp_path / "other")


def test_pre_training_takes_no_id_from_a_borrowed_config(llama, tmp_path):
    x, y, z = byte_tokenizer().encode("xyz")
    sizes = SIZES | {"vocab_size": 200, "hidden_size": 32}
    transformers.LlamaConfig(**sizes, pad_token_id=x, bos_token_id=y, eos_token_id=z).save_pretrained(
        tmp_path / "config"
    )
    source = write_jsonl(tmp_path / "text.jsonl", [{"text": "a lazy fox"}] * 40)
    data = Corpus(llama, source, tokens=16 * 4 * 40, sequence_length=16, batch_size=4, cache_dir=tmp_path / "cache")
    dt.seed_everything(0)
    trainer(tmp_path / "run").fit(LanguageModel(str(tmp_path / "config"), lr=1e-2, warmup_steps=0), datamodule=data)
    net = load(tmp_path / "run/pretrained")
    tokens = net.generate(torch.tensor([byte_tokenizer().encode("a l")]), max_new_tokens=20)[0]
    assert byte_tokenizer().decode(tokens) == "a lazy fox" + END
    assert (net.config.bos_token_id, net.config.eos_token_id, net.config.pad_token_id) == (257, 256, 256)
    assert net.get_input_embeddings().weight[x].any()


# Adapters


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_an_adapter_is_trained_further(llama, tmp_path, options):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "<a>")
    first = tune(tmp_path, llama, "first", tokenizer, lora_rank=2)
    adapter = tmp_path / "first/pretrained"
    assert tune(tmp_path, adapter, "still", lr=0.0, **options) == pytest.approx(first)

    more_tokens = save_tokenizer(tmp_path / "more", "<a>", "<b>")
    tune(tmp_path, adapter, "kept", more_tokens, lr=0.0, **options)
    assert export(tmp_path / "kept", "--merge") == 0
    (tmp_path / "kept/merged/chat_template.jinja").write_text((tokenizer / "chat_template.jinja").read_text())
    assert score(load(tmp_path / "kept/merged"), tmp_path / "kept/merged") == pytest.approx(first, abs=0.01)

    second = tune(tmp_path, adapter, **options)
    assert second < first - 0.02 and export(tmp_path / "run", "--merge") == 0
    assert score(load(tmp_path / "run/merged"), tokenizer) == pytest.approx(second)
    assert score(
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/pretrained"), tokenizer
    ) == pytest.approx(second)


def test_a_checkpoint_keeps_the_changed_configuration_for_merging_but_not_the_hubs_token(llama, tmp_path):
    val_loss = tune(tmp_path, llama, lora_rank=2, config={"token": "open-sesame", "rms_norm_eps": 0.5})
    assert export(tmp_path / "run", "--merge") == 0
    assert score(load(tmp_path / "run/merged"), llama) == pytest.approx(val_loss)
    assert not any(b"open-sesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def save_base_that_never_chatted(folder):
    """Its tokenizer and its generation config end a text with "~", which has the id 93."""
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "~"
    return save_model(folder, tokenizer=tokenizer, eos_token_id=93)


def test_a_run_says_how_to_stop_an_adapter_whose_base_would_not(tmp_path, capfd):
    tune(tmp_path, save_model(tmp_path / "chats", eos_token_id=256), "a", settings={"progress": True}, lora_rank=2)
    assert "does not stop" not in capfd.readouterr().err
    tune(tmp_path, save_base_that_never_chatted(tmp_path / "base"), settings={"progress": True}, lora_rank=2)
    assert f"does not stop at {END}" in capfd.readouterr().err
    assert load(tmp_path / "run/pretrained").generation_config.eos_token_id == 93


def test_an_adapter_that_is_trained_further_on_text_still_stops_at_the_end_of_a_turn(tmp_path):
    tune(tmp_path, save_base_that_never_chatted(tmp_path / "base"), "first", lora_rank=2)
    trainer(tmp_path / "run", max_epochs=1).fit(CausalLM(str(tmp_path / "first/pretrained")), [BATCH])
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run/pretrained").eos_token_id == [93, 256]


@pytest.mark.parametrize("options", [{"lora_rank": 4}, {"lora_alpha": 1}, {"lora_targets": ["v_proj"]}])
def test_settings_that_contradict_the_adapter_are_refused(llama, tmp_path, options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(load(llama), config).save_pretrained(tmp_path / "adapter")
    CausalLM(str(tmp_path / "adapter"), lora_targets=["v_proj", "q_proj"])._follow_recipe_format(2)
    with pytest.raises(ValueError, match=f"Leave {next(iter(options))} out"):
        tune(tmp_path, tmp_path / "adapter", tokenizer=llama, **options)


BATCH = dict.fromkeys(("input_ids", "labels"), torch.arange(250, 258)[None])


def resized(name, seed):
    torch.manual_seed(seed)
    net = load(name)
    net.resize_token_embeddings(262, mean_resizing=False)
    return net


@pytest.mark.parametrize("parallel", [dt.DDP, pytest.param(dt.FSDP, marks=pytest.mark.slow)])
def test_an_adapter_keeps_the_frozen_rows_that_its_user_added(llama, tmp_path, pools, parallel):
    def fit():
        model = TransformersModel(
            peft.get_peft_model(resized(llama, 0), peft.LoraConfig(task_type="CAUSAL_LM")), lr=0.01
        )
        model.save_frozen_weights = False
        run = trainer(tmp_path / "run", max_epochs=2, parallel=parallel())
        run.fit(model, [BATCH] * 2, [BATCH])
        return run.metrics["val_loss"]

    val_loss = fit() if parallel is dt.DDP else pools[2].run(fit)[0]
    net = peft.PeftModel.from_pretrained(resized(llama, 1), tmp_path / "run/pretrained")
    assert net(**BATCH).loss.item() == pytest.approx(val_loss)

    trainer(tmp_path / "more", max_epochs=1).fit(CausalLM(str(tmp_path / "run/pretrained"), lr=0.0), [BATCH])
    net = peft.PeftModel.from_pretrained(resized(llama, 2), tmp_path / "more/pretrained")
    assert net(**BATCH).loss.item() == pytest.approx(val_loss)


@pytest.mark.parametrize("with_lora", [False, True])
def test_any_transformers_model_exports_a_folder_with_its_tokenizers_ids(tmp_path, with_lora):
    auto_class = transformers.AutoModelForSequenceClassification
    auto_class.from_config(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path / "base")
    net = auto_class.from_pretrained(tmp_path / "base")
    if with_lora:
        net = peft.get_peft_model(net, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    model = TransformersModel(net, byte_tokenizer(), lr=1e-2)
    batch = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 256]]), "labels": torch.tensor([0, 1])}
    run = trainer(tmp_path / "run", max_epochs=2)
    run.fit(model, [batch], [batch])  # Without the id of padding, the model takes only one sample at a time.
    assert export(tmp_path / "run", "-o", tmp_path / "out") == 0
    if with_lora:
        saved = peft.PeftModel.from_pretrained(
            auto_class.from_pretrained(tmp_path / "base", pad_token_id=256), tmp_path / "out"
        )
    else:
        saved = auto_class.from_pretrained(tmp_path / "out")
    assert saved(**batch).loss.item() == pytest.approx(run.metrics["val_loss"])


def fit_under_fsdp(ranks, run_dir, build, batch, epochs=2):
    def fit():
        torch.manual_seed(0)
        model = TransformersModel(build(), lr=1e-2, schedule="constant")
        model.save_frozen_weights = not isinstance(model.net, peft.PeftModel)
        run = trainer(run_dir, max_epochs=epochs, parallel=dt.FSDP())
        run.fit(model, [batch] * 2, [batch] * 2)
        return run.metrics["val_loss"]

    return ranks.run(fit)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, {"trainable_token_indices": [256]}],
)
def test_an_adapter_with_tied_rows_is_resumed_and_saved_under_fsdp(llama, tmp_path, two_ranks, options):
    def build():
        return peft.get_peft_model(load(llama), peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))

    fit_under_fsdp(two_ranks, tmp_path, build, BATCH, epochs=1)
    val_loss = fit_under_fsdp(two_ranks, tmp_path, build, BATCH)
    assert export(tmp_path) == 0
    for name in ("pretrained", "adapter"):
        assert peft.PeftModel.from_pretrained(load(llama), tmp_path / name)(**BATCH).loss.item() == pytest.approx(
            val_loss
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_shared_embeddings_that_were_loaded_in_bf16_are_saved_under_fsdp(tmp_path, two_ranks, kind):
    sizes = {"vocab_size": 258, "d_model": 16, "decoder_start_token_id": 0}
    if kind == "t5":
        sizes |= {"d_kv": 2, "d_ff": 8, "num_layers": 1}
    else:
        sizes |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    auto_class = transformers.AutoModelForSeq2SeqLM
    auto_class.from_config(transformers.AutoConfig.for_model(kind, **sizes)).bfloat16().save_pretrained(
        tmp_path / "base"
    )
    val_loss = fit_under_fsdp(two_ranks, tmp_path / "run", lambda: auto_class.from_pretrained(tmp_path / "base"), BATCH)
    assert export(tmp_path / "run") == 0
    for folder in (tmp_path / "run/pretrained", tmp_path / "run/model"):
        saved = auto_class.from_pretrained(folder)
        assert tensors_in(folder).keys() == tensors_in(tmp_path / "base").keys() and saved.dtype == torch.float32
        assert saved(**BATCH).loss.item() == pytest.approx(val_loss, rel=0.01)
        first_rows = auto_class.from_pretrained(tmp_path / "base").get_input_embeddings().weight
        assert not saved.get_input_embeddings().weight.equal(first_rows.float())
