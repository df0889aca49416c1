# A small sweep to try first: rl-launch --sweep sweeps/td3-pendulum.yaml --trials 20
program: td3_continuous_action_jax.py
method: bayes
metric:
  name: eval/mean_return
  goal: maximize
parameters:
  env_id:
    value: Pendulum-v1
  total_timesteps:
    value: 4000
  learning_starts:
    value: 400
  eval_frequency:
    value: 800
  hidden_sizes:
    value: [64, 64]
  seed:
    values: [1, 2, 3]
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  tau:
    distribution: log_uniform_values
    min: 0.002
    max: 0.2
  n_step:
    values: [1, 3]
  batch_size:
    values: [64, 256]
