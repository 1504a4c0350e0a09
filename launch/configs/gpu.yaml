# GPT-2's smallest architecture on the bytes of your own text, for GPUs with bf16.
model:
  class_path: dtrainer.recipes.gpt.GPT
  init_args:
    layers: 12
    heads: 12
    width: 768
    context: 1024
    lr: 6e-4
    warmup_share: 0.02
data:
  class_path: dtrainer.recipes.gpt.Text
  init_args:
    path: corpus.txt
    # Lower this if a GPU runs out of memory. The global batch stays as it is.
    batch_size: 16
trainer:
  run_dir: runs/gpu
  device: cuda
  precision: bf16
  compile: blocks
  max_steps: 20000
  global_batch_size: 512
  gradient_clip_norm: 1.0
  validate_every: 500 steps
  # A machine that dies without warning loses at most this much work.
  checkpoint_every: 15 min
  callbacks:
    - class_path: dtrainer.KeepBest
      init_args:
        monitor: val_loss
        k: 3
  loggers:
    - class_path: dtrainer.loggers.TensorBoardLogger
