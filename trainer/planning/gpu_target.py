"""Describes a GPU to XLA's compiler, so that it compiles for GPUs that are not present."""

from graft.trainer.topology import GPU_MEMORY_SHARE, Chip

_CORES = {"a100-40gb": 108, "a100": 108, "h100-pcie": 114, "b200": 148}  # the others have 132


def target_config(chip: Chip) -> str:
    """Returns XLA's GpuTargetConfigProto, as text. Its speeds steer only the choice of fusions."""
    major, is_ampere = int(chip.compute_capability), chip.compute_capability < 9
    shared_kib = 164 if is_ampere else 228
    return f"""
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} feature_extension: {"NONE" if is_ampere else "ACCELERATED_FEATURES"} }}
      core_count: {_CORES.get(chip.name, 132)}
      fpus_per_core: {64 if is_ampere else 128}
      threads_per_warp: 32
      threads_per_block_limit: 1024
      threads_per_core_limit: 2048
      block_dim_limit_x: {2**31 - 1}
      block_dim_limit_y: 65535
      block_dim_limit_z: 65535
      registers_per_core_limit: 65536
      registers_per_block_limit: 65536
      shared_memory_per_block: {48 * 1024}
      shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
      shared_memory_per_core: {shared_kib * 1024}
      l2_cache_size: {(40 if is_ampere else 50) * 2**20}
      device_memory_size: {int(chip.memory / GPU_MEMORY_SHARE)}
      memory_bandwidth: {(2000 if is_ampere else 3350) * 10**9}
      clock_rate_ghz: {1.41 if is_ampere else 1.98}
      device_interconnect_info {{ active_links: {12 if is_ampere else 18} }}
    }}
    platform_name: "CUDA"
    dnn_version_info {{ major: 9 minor: 10 }}
    device_description_str: "NVIDIA {chip.name.upper()}"
    """
