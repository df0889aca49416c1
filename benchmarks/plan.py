"""Every published measurement, by a name such as `fast/Hopper-v4/51`. No value was tuned on these seeds."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from benchmarks.measure import Numbers, printed, rate, training

TD3, SAC, PPO = "td3_continuous_action_jax.py", "hybrid_sac_goal.py", "ppo_brittle_star_jax.py"
OFFLINE = "td3_offline2online_jax.py"
CLEANRL = f"-m benchmarks.peers.cleanrl {{peer}}/{TD3}"
RIVAL = "-m benchmarks.peers.td3 --exploration-noise 0.2 --tau 0.02 --library"
WALKERS, BODIES = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4"), ("Ant-v4", "Humanoid-v4")
SEEDS, FRUGAL_SEEDS, SAC_SEEDS = (51, 52, 53, 54, 55), (61, 62, 63), (41, 42, 43, 44, 45)
RACE_MINUTES, CROSSQ_MINUTES = 3, 3.6
ABLATION_STEPS = 12_000
UNDONE = {  # each of the frugal preset's parts, put back to the default
    "nothing": "",
    "xqc": "--no-xqc --normalize-reward",
    "rate": "--learning-rate 3e-4",
}
PEERS = {  # how to fill each folder of --peers
    "cleanrl": f"put CleanRL's cleanrl/{TD3} there",
    "release": "check out commit 36c9cf4 there",
    "rltools": "pip install --no-deps --target it with rltools and pybind11; it needs a C++ compiler and OpenBLAS",
    "d3rlpy": "pip install --target it with d3rlpy",
    "rejax": "pip install --no-deps --target it with rejax, distrax and gymnax==0.0.9, and what they lack",
}


class Job(NamedTuple):
    command: str  # Python's arguments. The peer's folder is `{peer}`, and is on the path unless it is only an argument.
    measure: Callable[..., Numbers] = training
    peer: str = ""
    cores: int = 1
    alone: bool = False  # it is timed on the clock, so nothing else may run
    keeps_curve: bool = False
    needs_gpu: bool = False


def td3_returns() -> dict[str, Job]:
    jobs, racing = {}, partial(training, minutes=RACE_MINUTES)
    for seed, env in (*product(SEEDS, WALKERS), *product(SEEDS[1:4], BODIES)):
        command = f"{TD3} --preset fast --env-id {env} --seed {seed}"
        jobs[f"fast/{env}/{seed}"] = Job(command, keeps_curve=env in WALKERS)
    for env in WALKERS:
        task, sbx = f"--env-id {env} --seed {SEEDS[0]}", f"{RIVAL} sbx --normalize-obs --buffer-size 300000"
        # The best flags found. HalfCheetah's left SBX below a return of 200 on Hopper.
        sbx += " --tau 0.05 --steps-per-update 8" if env == WALKERS[0] else " --learning-rate 3e-4"
        jobs[f"race/{env}/CleanRL"] = Job(f"{CLEANRL} {task}", racing, "cleanrl", keeps_curve=True)
        jobs[f"race/{env}/SBX"] = Job(f"{sbx} {task}", racing, keeps_curve=True)
        jobs[f"race/{env}/RLtools"] = Job(f"{RIVAL} rltools {task}", racing, "rltools", keeps_curve=True)
    for seed in SEEDS:
        task = f"--env-id MountainCarContinuous-v0 --total-timesteps 100000 --seed {seed}"
        jobs[f"sparse/{seed}"] = Job(f"{TD3} --preset fast {task}")
    for seed, env in product(FRUGAL_SEEDS, WALKERS + BODIES):
        jobs[f"frugal/{env}/{seed}"] = Job(f"{TD3} --preset frugal --env-id {env} --seed {seed}")
    for env in WALKERS[::2]:
        task = f"--cpu-minutes {CROSSQ_MINUTES} --env-id {env} --seed {SEEDS[0]}"
        jobs[f"crossq/{env}"] = Job(f"-m benchmarks.peers.td3 --library crossq {task}")
    for seed, (part, flags) in product(SEEDS[:3], UNDONE.items()):
        task = f"--env-id {WALKERS[0]} --total-timesteps {ABLATION_STEPS} --seed {seed}"
        jobs[f"ablation/{part}/{seed}"] = Job(f"{TD3} --preset frugal {task} {flags}".strip())
    return jobs


def timing(command: str, after_step: int, steps: int, cores: int, peer: str = "") -> Job:
    return Job(
        f"{command} --total-timesteps {after_step + steps}", partial(rate, after_step=after_step), peer, cores, True
    )


def td3_speeds() -> dict[str, Job]:
    """Each follows its baseline at once, so that the machine's drift meets both alike."""
    jobs, hopper = {}, "--env-id Hopper-v4 --learning-starts 500"
    for cores in (1, 2):
        jobs[f"speed/defaults/{cores}/peer"] = timing(f"{CLEANRL} {hopper}", 700, 2000, cores, "cleanrl")
        jobs[f"speed/defaults/{cores}/ours"] = timing(f"{TD3} {hopper} --eval-episodes 0", 700, 2000, cores)
    for env, cores in product(WALKERS, (1, 2)):
        fast = f"{TD3} --preset fast --env-id {env} --eval-episodes 0"
        jobs[f"speed/{env}/{cores}/peer"] = timing(f"{{peer}}/{fast} --num-envs 8", 7000, 25_000, cores, "release")
        jobs[f"speed/{env}/{cores}/ours"] = timing(fast, 7000, 25_000, cores)
    slow = f"{TD3} --preset fast --env-id Pendulum-v1 --wrappers benchmarks.slow:Sleep --learning-starts 80"
    jobs["speed/workers/2/peer"] = timing(f"{slow} --eval-episodes 0", 300, 600, 2)
    jobs["speed/workers/2/ours"] = timing(f"{slow} --eval-episodes 0 --workers 8", 300, 2700, 2)
    jobs["gpu/peer"] = timing(f"{CLEANRL} {hopper}", 1000, 3000, 4, "cleanrl")._replace(needs_gpu=True)
    jobs["gpu/ours"] = timing(f"{TD3} {hopper} --eval-episodes 0", 1000, 3000, 4)._replace(needs_gpu=True)
    return jobs


def hybrid_sac() -> dict[str, Job]:
    tasks = {name: f"--env-id {name}-v0" for name in ("Goal", "Platform", "CatchPoint")}
    tasks |= {f"HardMove{n}": f"--env-id HardMove-v0 --env-kwargs actuators={n}" for n in (4, 6, 8, 10)}
    jobs = {}
    for name, task in tasks.items():
        for seed in SAC_SEEDS if name in ("Goal", "Platform") else SAC_SEEDS[:3]:
            jobs[f"sac/{name}/{seed}"] = Job(f"{SAC} {task} --eval-episodes 1000 --seed {seed}")
    jobs["sac/controller"] = Job("-m benchmarks.particle_controller", printed)
    jobs["updates/release"] = Job("benchmarks/sac_update.py Goal-v0", printed, "release", alone=True)
    jobs["updates/Goal"] = Job("benchmarks/sac_update.py Goal-v0", printed, alone=True)
    for n in (2, 8, 10):
        jobs[f"updates/{2**n}"] = Job(f"benchmarks/sac_update.py HardMove-v0 actuators={n}", printed, alone=True)
    return jobs


def ppo() -> dict[str, Job]:
    jobs = {f"star/{seed}": Job(f"{PPO} --eval-episodes 50 --seed {seed}") for seed in SEEDS}
    jobs["batch/overhead"] = Job("-m benchmarks.batches overhead", printed, cores=2, alone=True)
    for seed, name in product((11, 12, 13), ("ours", "release", "stable_baselines3", "rejax")):
        peer = name if name in PEERS else ""
        command = f"-m benchmarks.batches race --name {name} --seed {seed}" + (" --home {peer}" if peer else "")
        jobs[f"batch/{name}/{seed}"] = Job(command, printed, peer, cores=2, alone=True)
    return jobs


def offline() -> dict[str, Job]:
    door = f"{OFFLINE} --dataset D4RL/door/human-v2 --download-dataset"
    jobs = {f"door/ours/{seed}": Job(f"{door} --seed {seed}") for seed in (11, 12, 13)}
    for method in ("AWAC", "IQL", "Cal-QL"):
        jobs[f"door/{method}"] = Job(f"-m benchmarks.peers.door --method {method}", printed, "d3rlpy")
    jobs["tank"] = Job("-m benchmarks.tank_race {peer}", printed, "d3rlpy")
    return jobs


JOBS = td3_returns() | td3_speeds() | hybrid_sac() | ppo() | offline()
