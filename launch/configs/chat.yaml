# Fine-tunes a chat model with LoRA, on the conversations in chat.jsonl. See docs/language-models.md.
model:
  class_path: dtrainer.recipes.causal_lm.CausalLM
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    # To train all weights, remove this and lower lr to about 2e-5.
    lora_rank: 16
    lr: 2e-4
    warmup_steps: 0.03
data:
  class_path: dtrainer.recipes.causal_lm.ChatData
  init_args:
    train: chat.jsonl
    batch_size: 8
trainer:
  run_dir: runs/chat
  max_epochs: 1
  gradient_clip_norm: 1.0
  validate_every: 200 steps
  checkpoint_every: 15 min
  callbacks:
    - class_path: dtrainer.KeepBest
      init_args:
        monitor: val_loss
