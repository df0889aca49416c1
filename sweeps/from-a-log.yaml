# For a dataset without an env: rl-launch --sweep sweeps/from-a-log.yaml --trials 10 -- --dataset DATASET
# For wandb, add the dataset under parameters.
program: td3_offline2online_jax.py
method: bayes
metric:
  name: eval/estimated_value
  goal: maximize
parameters:
  offline_steps:
    value: 5000
  holdout:
    value: 0.1
  hidden_dims:
    value: [64, 64]
  loss_temp:
    distribution: log_uniform_values
    min: 0.1
    max: 10.0
  expectile:
    values: [0.7, 0.8, 0.9]
