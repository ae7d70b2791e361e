"""What Google bills on a free TPU too: every byte that crosses between regions, and files kept after deletion."""

from collections.abc import Sequence
from dataclasses import dataclass

from upath import UPath

from graft.core.errors import GraftError, InputError
from graft.core.progress import warn
from graft.core.storage import is_bucket, translate_storage_errors

ALLOW = "set `allow_other_regions: true` in the cluster file, and pay for the traffic"

# Other dual-regions list their own parts.
_NAMED_DUAL_REGIONS = {
    "asia1": ["asia-northeast1", "asia-northeast2"],
    "eur4": ["europe-north1", "europe-west4"],
    "eur5": ["europe-west1", "europe-west2"],
    "eur7": ["europe-west2", "europe-west3"],
    "eur8": ["europe-west3", "europe-west6"],
    "nam4": ["us-central1", "us-east1"],
}


def check_region(place: UPath, zones: Sequence[str]) -> None:
    """Refuses a bucket that some of the zones pay to read. Anything but a bucket passes."""
    if not is_bucket(place):
        return
    bucket = f"{place.protocol}://{place.drive}"
    where, free = _location(place) if place.protocol == "gs" else ("outside Google Cloud", [])
    if far := [zone for zone in zones if region_of(zone) not in free]:
        near = [zone for zone in zones if zone not in far]
        move = f"Keep only {', '.join(near)} in `zones`" if near else f"Use a bucket in {region_of(far[0])}"
        raise InputError(
            f"{bucket} is {where}, so a slice in {' or '.join(far)} is billed for the data that it moves.",
            f"{move}. Or {ALLOW}.",
        )


def crosses_regions(source: UPath, target: UPath) -> bool:
    """Tells whether a copy leaves the region of the source's bucket. Only two gs:// buckets can be compared."""
    if not is_bucket(source) or (source.protocol, source.drive) == (target.protocol, target.drive):
        return False
    return not source.protocol == target.protocol == "gs" or _location(source) != _location(target)


@dataclass(frozen=True)
class KeptFiles:
    """A bucket's settings that keep deleted files. A new bucket keeps them for a week."""

    bucket: str
    flags: list[str]  # of the command that turns those settings off

    @classmethod
    def of(cls, out: UPath) -> "KeptFiles | None":
        """Returns None if the folder is not in such a bucket, as far as this user may see."""
        if out.protocol != "gs":
            return None
        try:
            with translate_storage_errors(out):
                settings = out.fs.info(out.drive)
        except (GraftError, FileNotFoundError):  # not everyone who may write may read the settings
            return None
        flags = []
        if int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
            flags.append("--clear-soft-delete")
        if settings.get("versioning", {}).get("enabled"):
            flags.append("--no-versioning")
        return cls(f"gs://{out.drive}", flags) if flags else None

    @property
    def cause(self) -> str:
        return f"{self.bucket} keeps deleted files, so pruned checkpoints are still billed."

    @property
    def command(self) -> str:
        return f"gcloud storage buckets update {self.bucket} {' '.join(self.flags)}"

    def warn(self) -> None:
        warn(f"{self.cause} Run `{self.command}`.")


def _location(place: UPath) -> tuple[str, list[str]]:
    """Returns a bucket's location in words, and the regions that read it for free: none, for a multi-region."""
    try:
        # gcsfs has no method for this request. Unlike `info`, it needs only the permission to list files.
        with translate_storage_errors(place):
            layout = place.fs.call("GET", "b/{}/storageLayout", place.drive, json_out=True)
    except FileNotFoundError:
        raise InputError(f"The bucket {place.drive} does not exist.", "Check its name, or create it.") from None
    location, kind = layout["location"].lower(), layout["locationType"]
    if kind == "multi-region":
        return f"in the multi-region {location.upper()}", []
    parts = layout.get("customPlacementConfig", {}).get("dataLocations") or _NAMED_DUAL_REGIONS.get(location)
    regions = [region_of(part.lower()) for part in parts or [location]]
    return f"in {' and '.join(regions)}", regions


def region_of(zone: str) -> str:
    return "-".join(zone.split("-")[:2])
