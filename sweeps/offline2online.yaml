# Pre-train once:  python td3_offline2online_jax.py --dataset DATASET --total-timesteps 0 --run-dir runs/pretrained
# Then: wandb sweep sweeps/offline2online.yaml, and: wandb agent --forward-signals SWEEP_ID
program: td3_offline2online_jax.py
method: bayes
metric:
  name: eval/mean_return
  goal: maximize
parameters:
  init_from:
    value: runs/pretrained
  total_timesteps:
    value: 50000
  seed:
    values: [1, 2, 3]
  pull:
    distribution: log_uniform_values
    min: 0.03
    max: 3.0
  pull_half_life:
    values: [2000, 15000]
  exploration_noise:
    values: [0.05, 0.1, 0.2]
  n_step:
    values: [3, 5]
