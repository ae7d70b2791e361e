import pytest

from graft.core.errors import InputError
from graft.core.storage import locate
from graft.launch.regions import KeptFiles, check_region

PAIR = {"customPlacementConfig": {"dataLocations": ["US-CENTRAL1", "US-EAST5"]}}
ZONE = {"customPlacementConfig": {"dataLocations": ["US-EAST5-B"]}}


@pytest.mark.parametrize(
    "location, kind, more, zones, refusal",
    [
        ("US-CENTRAL2", "region", {}, ["us-central2-b"], None),
        ("EUROPE-WEST1", "region", {}, ["europe-west10-a"], "is in europe-west1, .* a bucket in europe-west10"),
        ("US-EAST1", "region", {}, ["us-east1-d", "us-east5-a"], "slice in us-east5-a is .* Keep only us-east1-d in"),
        ("US", "multi-region", {}, ["us-central2-b"], "in the multi-region US"),
        ("EUR4", "dual-region", {}, ["europe-west4-a"], None),
        ("NAM4", "dual-region", {}, ["us-central2-b"], "in us-central1 and us-east1"),
        ("US", "dual-region", PAIR, ["us-east5-a", "us-central1-f"], None),
        ("US", "dual-region", PAIR, ["us-east1-d"], "in us-central1 and us-east5"),
        ("US-EAST5", "zone", ZONE, ["us-east5-a"], None),
    ],
)
def test_a_bucket_must_be_free_to_read_from_every_zone(gcs, gcs_server, location, kind, more, zones, refusal):
    gcs_server.layouts[gcs.drive] = {"location": location, "locationType": kind, **more}
    if refusal is None:
        return check_region(gcs / "out", zones)
    with pytest.raises(InputError, match=f"(?s){refusal}.*allow_other_regions"):
        check_region(gcs / "out", zones)


def test_other_places(gcs, tmp_path):
    check_region(locate(tmp_path), ["us-central2-b"])
    with pytest.raises(InputError, match="s3://far is outside Google Cloud"):
        check_region(locate("s3://far/data"), ["us-central2-b"])
    with pytest.raises(InputError, match="The bucket absent does not exist"):
        check_region(locate("gs://absent/out"), ["us-central2-b"])


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, "--clear-soft-delete"),
        ({"versioning": {"enabled": True}}, "--no-versioning"),
        ({"softDeletePolicy": {"retentionDurationSeconds": "0"}}, None),
    ],
)
def test_a_bucket_that_keeps_deleted_files_is_found(gcs, gcs_server, settings, flag):
    gcs_server.settings[gcs.drive] = settings
    kept = KeptFiles.of(gcs / "out")
    assert (kept and kept.command) == (flag and f"gcloud storage buckets update gs://{gcs.drive} {flag}")
