"""Restarts by torchrun, and jobs on two machines that have no folder in common."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from jobs import Jobs, after, hold, hook, outcome, saved_steps, send, train, wait_for
from rank_pool import free_port


def launches(run_dir, field):
    return [json.loads(line)[field] for line in (run_dir / "launches.jsonl").read_text().splitlines()]


def test_the_first_restart_recovers_even_with_no_run_dir(jobs):
    def die_once():
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            wait_for(lambda: list(Path().glob("runs/*/checkpoints/last.pt")))
            send(signal.SIGKILL)()

    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "--max-restarts", 1
    jobs.torchrun(lambda: train(after(6, die_once, on=1), run_dir=None), *options).succeeds()
    (run_dir,) = (jobs.folder / "runs").iterdir()
    assert launches(run_dir, "step") == [0, 4]
    assert outcome(run_dir) == jobs.uninterrupted()


@pytest.mark.long
def test_an_elastic_job_continues_with_another_number_of_machines(jobs):
    """It starts on one machine, a second joins, and then that one is lost."""

    def wait_for_a_change(trainer):
        if (trainer.step, trainer.world.size) in ((3, 1), (9, 2)):
            trainer.world.barrier()
            Path(f"held-{trainer.step}").touch()
            wait_for(lambda: trainer.world.signal_seen or trainer.world.barrier())

    def agent(address, is_host):
        rendezvous = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=8"
        return jobs.torchrun(
            lambda: train(hook("on_step_end", wait_for_a_change)),
            *("--nnodes", "1:2", "--max-restarts", 1, "--local-addr", address, "--rdzv-id", "elastic"),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-conf", rendezvous),
            environment={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )

    port = free_port()
    first = agent("127.0.0.1", is_host=1).reaches(jobs.folder / "held-3")
    second = agent("127.0.0.2", is_host=0).reaches(jobs.folder / "held-9")
    wait_for(lambda: 8 in saved_steps(jobs.run_dir))
    kill([each for each in jobs.alive() if second.processes[0].pid in (each.pid, each.ppid())])
    first.succeeds()
    second.wait()

    assert launches(jobs.run_dir, "world_size") == [1, 2, 1]
    assert launches(jobs.run_dir, "step") == [0, 3, 8]
    ended, uninterrupted = outcome(jobs.run_dir), jobs.uninterrupted()
    torch.testing.assert_close(ended["weights"], uninterrupted["weights"], atol=1e-5, rtol=0)
    for row, expected in zip(ended["jsonl"], uninterrupted["jsonl"], strict=True):
        assert row.pop("phase") == expected["phase"]
        assert row == pytest.approx({name: expected[name] for name in expected if name != "phase"}, abs=1e-5)


def kill(processes):
    """All at once: a rank that outlived its torchrun for a moment would ask for a save."""
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()


class Network:
    """Two network namespaces and one link between them."""

    def __init__(self, undo):
        self.names = [f"dtrainer-{secrets.token_hex(4)}" for _ in range(2)]
        for name in self.names:
            self._ip(f"netns add {name}")
            undo.callback(self._ip, f"netns delete {name}")
        self._ip(f"link add eth0 netns {self.names[0]} type veth peer name eth0 netns {self.names[1]}")
        for index, name in enumerate(self.names):
            self._ip(f"-n {name} address add 192.0.2.{index + 1}/24 dev eth0")
            self._ip(f"-n {name} link set lo up")
            self.set_link(index, "up")

    def set_link(self, index, state):
        self._ip(f"-n {self.names[index]} link set eth0 {state}")

    def _ip(self, command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def network():
    with contextlib.ExitStack() as undo:
        try:
            made = Network(undo)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        yield made


@pytest.mark.timeout(600)
def test_two_machines_survive_the_loss_of_either_and_a_cut_link(tmp_path, network):
    def launch(*callbacks):
        for index in range(2):
            network.set_link(index, "up")
        port = next(ports)
        return [
            machine.torchrun(
                lambda: train(*callbacks, timeout="8 s", checkpoint_every="2 steps"),
                *("--nnodes", 2, "--node-rank", index, "--master-addr", "192.0.2.1", "--master-port", port),
                prefix=["ip", "netns", "exec", network.names[index]],
                environment={"GLOO_SOCKET_IFNAME": "eth0"},
            )
            for index, machine in enumerate(machines)
        ]

    def break_at(step, harm, survivors):
        agents = launch(hold(step, until=lambda _: Path("go").exists()))
        for agent, machine in zip(agents, machines, strict=True):
            agent.reaches(machine.folder / "held")
        wait_for(lambda: step - 1 in saved_steps(run_dir))
        harm()
        for machine in machines:
            (machine.folder / "go").touch()
        for agent, machine in zip(agents, machines, strict=True):
            agent.wait()
            machine.leave_no_process()
            (machine.folder / "go").unlink()
            (machine.folder / "held").unlink()
        return [agents[index].ends_with(1).output for index in survivors]

    def lose_power(index):
        # The link goes first, so that the other machine gets no word of closed connections.
        network.set_link(index, "down")
        kill(machines[index].alive())

    with Jobs(tmp_path / "first") as first, Jobs(tmp_path / "second") as second:
        machines, run_dir, ports = [first, second], first.run_dir, iter(range(29500, 29600))
        no_answer, no_contact = "It does not answer", "rank 1 lost contact with the other ranks"

        (output,) = break_at(5, lambda: lose_power(1), survivors=[0])
        assert "rank 1 stalled" in output and no_answer in output
        (output,) = break_at(7, lambda: lose_power(0), survivors=[1])
        assert no_contact in output
        outputs = break_at(9, lambda: network.set_link(1, "down"), survivors=[0, 1])
        assert no_answer in outputs[0] and no_contact in outputs[1]
        for agent in launch():
            agent.succeeds()

        assert launches(run_dir, "step") == [0, 4, 6, 8]
        assert outcome(run_dir) == first.uninterrupted()
        assert not list(second.folder.iterdir())
