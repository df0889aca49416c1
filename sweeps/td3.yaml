# wandb sweep sweeps/td3.yaml, and then: wandb agent --forward-signals SWEEP_ID
program: td3_continuous_action_jax.py
method: bayes
metric:
  name: eval/mean_return
  goal: maximize
parameters:
  env_id:
    value: Hopper-v4
  total_timesteps:
    value: 200000
  eval_frequency:
    value: 20000
  seed:
    values: [1, 2, 3]
  learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 3.0e-3
  tau:
    values: [0.005, 0.02]
  exploration_noise:
    values: [0.1, 0.2]
  batch_size:
    values: [128, 256]
  normalize_obs:
    values: [false, true]
