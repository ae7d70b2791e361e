"""Checks kernels on one chip, in a process that may die of them. It prints its state before each check."""

import json
import pickle
import sys

import jax

from graft.core.hosts import Host
from graft.trainer.devices import use_devices
from graft.trainer.self_check.kernels import STATE, Check, Results, pending_checks


def main() -> None:
    request, results = pickle.load(sys.stdin.buffer)  # from the parent
    with use_devices(request.config.accelerator, Host()) as topology:
        square = jax.numpy.ones((256, 256))
        jax.jit(jax.grad(lambda x: (x @ x).sum()))(square).block_until_ready()  # a bad flag may show only here
        for check, run in pending_checks(request, topology.chip, results):
            _report(results, check)
            results[check] = run()
            if results[check]:  # it may have left the device unusable, so the next check gets a new process
                break
        _report(results, None)


def _report(results: Results, running: Check | None) -> None:
    print(f"\n{STATE.decode()}{json.dumps({'results': results, 'running': running})}", flush=True)


if __name__ == "__main__":
    main()
