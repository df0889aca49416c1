# wandb sweep sweeps/ppo.yaml, and then: wandb agent --forward-signals SWEEP_ID
program: ppo_brittle_star_jax.py
method: bayes
metric:
  name: eval/mean_return
  goal: maximize
parameters:
  env_id:
    value: BrittleStarDirected-v0
  seed:
    values: [1, 2, 3]
  segments_per_arm:
    value: [4, 0, 4, 4, 4]
  learning_rate:
    distribution: log_uniform_values
    min: 2.0e-4
    max: 3.0e-3
  initial_std:
    distribution: uniform
    min: 0.3
    max: 1.0
  gamma:
    values: [0.95, 0.99]
  target_kl:
    values: [null, 0.03]
  clip_vloss:
    values: [false, true]
