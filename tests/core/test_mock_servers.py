import subprocess
import sys

ROUND_TRIP = """
import sys
import jax.numpy as jnp
from orbax.checkpoint import v1 as ocp

ocp.save(sys.argv[1], {"w": jnp.arange(6.0)})
print(ocp.load(sys.argv[1])["w"].tolist())
"""


def test_orbax_saves_to_and_loads_from_the_gcs_mock(gcs):
    done = subprocess.run([sys.executable, "-c", ROUND_TRIP, str(gcs / "step")], capture_output=True, text=True)
    assert done.stdout.strip() == "[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]", done.stderr
    assert any(file.name == "manifest.ocdbt" for file in (gcs / "step").rglob("*"))
