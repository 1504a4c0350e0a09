# A GPT with 6.4 billion parameters, sharded over 8 or more GPUs of 40 GB, on the bytes of your own text.
# See what it needs with: dtrainer estimate --config launch/configs/fsdp.yaml --ranks 8
model:
  class_path: dtrainer.recipes.gpt.GPT
  init_args:
    layers: 32
    heads: 32
    width: 4096
    context: 2048
    lr: 3e-4
    warmup_share: 0.02
data:
  class_path: dtrainer.recipes.gpt.Text
  init_args:
    path: corpus.txt
    # Lower this if a GPU runs out of memory. The global batch stays as it is.
    batch_size: 4
trainer:
  # Every rank writes its shards here, so all machines must share this folder.
  run_dir: runs/fsdp
  device: cuda
  precision: bf16
  parallel:
    class_path: dtrainer.FSDP
    init_args:
      activation_checkpointing: true
      # With several machines, one replica for each keeps the all-gathers inside a machine.
      replicas: 1
  max_steps: 20000
  global_batch_size: 512
  gradient_clip_norm: 1.0
  validate_every: 500 steps
  checkpoint_every: 15 min
  callbacks:
    - class_path: dtrainer.KeepBest
      init_args:
        monitor: val_loss
