# wandb sweep sweeps/hybrid_sac.yaml, and then: wandb agent --forward-signals SWEEP_ID
program: hybrid_sac_goal.py
method: bayes
metric:
  name: eval/p_goal
  goal: maximize
parameters:
  env_id:
    value: Goal-v0
  eval_episodes:
    value: 1000
  seed:
    values: [1, 2, 3]
  policy_lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 3.0e-3
  ent_c:
    distribution: uniform
    min: -4.0
    max: -1.0
  gamma:
    values: [0.95, 0.99]
  hidden_sizes:
    values: [[256], [128, 128]]
  weights_init:
    values: [kaiming, orthogonal]
