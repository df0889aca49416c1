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
  temp_online:
    distribution: log_uniform_values
    min: 0.1
    max: 10.0
  tau_actor:
    values: [0.0005, 0.005]
  critic_warmup:
    values: [0, 2500, 5000]
  symmetric:
    values: [false, true]
