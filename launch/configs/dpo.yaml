# Trains the adapter from chat.yaml further, on the preferences in pairs.jsonl. See docs/preferences.md.
model:
  class_path: dtrainer.recipes.preferences.DPO
  init_args:
    name: runs/chat/pretrained
    beta: 0.1
    warmup_steps: 0.1
data:
  class_path: dtrainer.recipes.preferences.PreferenceData
  init_args:
    train: pairs.jsonl
    batch_size: 4
trainer:
  run_dir: runs/dpo
  max_epochs: 1
  gradient_clip_norm: 1.0
  validate_every: 200 steps
  checkpoint_every: 15 min
  callbacks:
    - class_path: dtrainer.KeepBest
      init_args:
        monitor: val_loss
