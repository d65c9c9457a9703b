text:
  file: null  # Any text file. Without it, the language reference that ships with Python.
  sequence_length: 32

train_input:
  batch_size: 16

eval_input:
  batch_size: 16

model:
  width: 64
  layers: 1
  heads: 4
  dropout: 0.1

optimizer:
  optimizer_type: adamw
  weight_decay_rate: 0.01
  exclude_from_weight_decay: [bias, norm]
  max_gradient_norm: 1.0
  learning_rate:
    - scheduler: Linear
      initial_learning_rate: 1e-5
      end_learning_rate: 5e-3
      steps: 30
    - scheduler: Cosine
      initial_learning_rate: 5e-3
      decay_steps: 370

runconfig:
  max_steps: 400
  eval_steps: 20
  save_summary_steps: 50
  model_dir: model_dir
