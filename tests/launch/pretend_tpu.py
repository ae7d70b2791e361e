"""The mock TPU API, with slices whose hosts are real: lab hosts that tell Ray that they have 4 chips each."""

import itertools
import sys
from contextlib import contextmanager

from graft.launch.clusters.tpu.grant import SliceType
from tests.launch.lab import open_lab
from tests.support.servers.tpu import TpuApi
from tests.support.tiny import write_yaml

TOPOLOGIES = {"v4-8": "2x2x1", "v4-16": "2x2x2", "v6e-4": "2x2"}


class PretendTpu(TpuApi):
    """`hosts` are those of the present slices. A slice has the addresses of an earlier one, and new host keys.

    The last host of each of the next `without_chips` slices boots without its chips.
    """

    def __init__(self, lab, devices):
        self.lab, self.devices, self.slices, self.without_chips = lab, devices, {}, 0
        super().__init__()

    @property
    def hosts(self):
        return [host for hosts in list(self.slices.values()) for host in hosts]

    def cluster_file(self, **more):
        settings = {"backend": "tpu", "project": "trial", "endpoint": self.url, "python": sys.executable}
        if "grant" not in more:
            settings |= {"zones": ["us-central2-b"], "accelerator": "v4-16", "spot": True}
        return write_yaml(self.lab.folder / "cluster.yaml", settings | more)

    def boot(self, resource):
        user, _, key = resource.spec["node"]["metadata"]["ssh-keys"].partition(":")
        posing = {
            "TPU_NAME": resource.spec["nodeId"],
            "TPU_ACCELERATOR_TYPE": resource.type,
            "TPU_TOPOLOGY": TOPOLOGIES[resource.type],
            "JAX_NUM_CPU_DEVICES": self.devices,
        }
        chips = [4] * SliceType.parse(resource.type).hosts
        if self.without_chips:
            self.without_chips, chips[-1] = self.without_chips - 1, 0
        taken = {host.ip for host in self.hosts}
        free = (ip for number in itertools.count(100) if (ip := f"10.7.0.{number}") not in taken)
        self.slices[resource.path] = [
            self.lab.add_host(
                {user: key}, next(free), TPU_WORKER_ID=index, RAY_OVERRIDE_RESOURCES=f'{{"TPU": {count}}}', **posing
            )
            for index, count in enumerate(chips)
        ]
        return [(host.ip, host.ip) for host in self.slices[resource.path]]

    def halt(self, resource):
        for host in reversed(self.slices.pop(resource.path)):
            host.power_off()

    def host_keys(self, resource):
        return [host.public_key for host in self.slices[resource.path]]


@contextmanager
def pretend_tpu(folder, devices=1):
    with open_lab(folder) as lab:
        tpu = PretendTpu(lab, devices)
        try:
            yield tpu
        finally:
            tpu.close()
