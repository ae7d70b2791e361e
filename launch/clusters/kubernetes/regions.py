"""Where a Kubernetes cluster's nodes are, and which buckets they would be billed for reading."""

import re
from dataclasses import dataclass

from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import translate_storage_errors
from graft.launch.regions import ALLOW, check_region

REGION_LABEL, ZONE_LABEL = "topology.kubernetes.io/region", "topology.kubernetes.io/zone"
_STATE_IT = f"State it with `node_selector: {{{REGION_LABEL}: REGION}}`"
_GOOGLE_LOCATION = re.compile(r"[a-z]+-[a-z]+\d+(-[a-z0-9]+)?")
_AWS_REGION = re.compile(r"[a-z]{2}(-[a-z]+)+?-\d+")  # also the start of a zone's name
_CONTEXT = re.compile(r"gke_[^_]+_([^_]+)_[^_]+|arn:aws[\w-]*:eks:([^:]+):.+")  # as gcloud and aws name it


@dataclass(frozen=True)
class NodeLocation:
    """Both are empty for a cluster that is in neither cloud."""

    google_zones: list[str]
    aws_regions: list[str]

    @classmethod
    def stated(cls, node_selector: dict[str, str], context: str | None) -> "NodeLocation | None":
        """Returns what a cluster file says, or None if it says nothing."""
        stated = node_selector.get(ZONE_LABEL) or node_selector.get(REGION_LABEL)
        if not stated and (match := _CONTEXT.fullmatch(context or "")):
            stated = match[1] or match[2]
        if not stated:
            return None
        return cls([stated] if _GOOGLE_LOCATION.fullmatch(stated) else [], _aws_regions([stated]))

    @classmethod
    def of_nodes(cls, provider_ids: list[str]) -> "NodeLocation":
        """Reads ids such as gce://PROJECT/ZONE/NAME and aws:///ZONE/NAME."""

        def zones(prefix: str) -> list[str]:
            return sorted({each.split("/")[3] for each in provider_ids if each.startswith(prefix)})

        return cls(zones("gce://"), _aws_regions(zones("aws://")))


def check_bucket(place: UPath, nodes: NodeLocation | None) -> None:
    """Refuses a bucket that the nodes pay to read, or may pay to read because their location is unknown."""
    bucket = f"{place.protocol}://{place.drive}"
    if nodes is None:
        cause = f"graft cannot list the cluster's nodes, so it cannot check that {bucket} is in their region."
        raise InputError(cause, f"{_STATE_IT}. Or {ALLOW}.")
    if nodes.google_zones:
        check_region(place, nodes.google_zones)
    elif place.protocol == "gs":
        cause = f"The cluster is outside Google Cloud, so it is billed for what it reads from {bucket}."
        raise InputError(cause, f"Use storage near the cluster. Or {ALLOW}.")
    elif place.protocol == "s3":
        _check_s3(place, nodes.aws_regions)


def _check_s3(place: UPath, regions: list[str]) -> None:
    try:
        with translate_storage_errors(place):
            headers = place.fs.call_s3("head_bucket", Bucket=place.drive)["ResponseMetadata"]["HTTPHeaders"]
    except FileNotFoundError:
        raise InputError(f"The bucket {place.drive} does not exist.", "Check its name, or create it.") from None
    region, bucket = headers.get("x-amz-bucket-region"), f"s3://{place.drive}"
    if region and (far := [each for each in regions if each != region]):
        cause = f"{bucket} is in {region}, so nodes in {' or '.join(far)} are billed for the data that they move."
        raise InputError(cause, f"Use a bucket in {far[0]}. Or {ALLOW}.")
    if not regions and headers.get("server") == "AmazonS3":  # other servers speak S3's protocol too
        cause = f"The cluster's nodes are not known to be in AWS, which bills for what leaves it from {bucket}."
        raise InputError(cause, f"If they are in {region}: {_STATE_IT}. Or {ALLOW}.")


def _aws_regions(locations: list[str]) -> list[str]:
    return sorted({match[0] for location in locations if (match := _AWS_REGION.match(location))})
