# Fine-tunes a model of 70 billion parameters with its base in 4 bits, sharded over two or more GPUs of 48 GB.
# See what it needs with: dtrainer estimate --config launch/configs/qlora.yaml --ranks 2
model:
  class_path: dtrainer.recipes.causal_lm.CausalLM
  init_args:
    name: meta-llama/Llama-3.3-70B-Instruct
    base_dtype: nf4
    lora_rank: 16
    lr: 1e-4
    warmup_steps: 0.03
    gradient_checkpointing: true
    # Under FSDP, each generated token gathers the whole model.
    samples: 0
data:
  class_path: dtrainer.recipes.causal_lm.ChatData
  init_args:
    train: chat.jsonl
    max_length: 2048
    batch_size: 2
trainer:
  run_dir: runs/qlora
  device: cuda
  parallel:
    class_path: dtrainer.FSDP
  max_epochs: 1
  global_batch_size: 16
  gradient_clip_norm: 1.0
  validate_every: 200 steps
  checkpoint_every: 15 min
  callbacks:
    - class_path: dtrainer.KeepBest
      init_args:
        monitor: val_loss
