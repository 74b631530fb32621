"""SageMaker Ground Truth: a manifest with a line of JSON for each image, and in it a key for each labelling job."""

import re
from typing import Any

from detector.datasets.parsing import id_key, read_json_lines
from detector.datasets.readers.entries import Entry, Instance, class_name, from_entries, numbers_at, record_errors
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.errors import UserError

# A verification job's owner names its verdicts.
_REJECTS = re.compile(
    r"bad|wrong|reject|fail|miss|poor|in(correct|valid|accurate|complete)|(?<![a-z])not?(?![a-z])", re.I
)
_ACCEPTS = re.compile(r"good|correct|right|accept|approve|pass|valid|accurate|complete|yes|ok", re.IGNORECASE)


def read_sagemaker(source: Source, reading: Reading) -> Parsed:
    entries = []
    for number, record in read_json_lines(source.path, reading.config.encoding):
        with record_errors(f"{source.path}, line {number}"):
            image = str(record["source-ref"])
            if jobs := _box_jobs(record, image, reading):
                sizes = record[jobs[-1]].get("image_size")
                size = numbers_at(sizes[0], "height", "width") if sizes else (0, 0)
                entries.append(Entry(image, size, [one for job in jobs for one in _objects(record, job)]))
    if not entries:
        raise UserError(
            f"{source.path} is a SageMaker manifest without boxes: a job's input, the output of another task, "
            "or one whose boxes were all rejected.\n"
            "Name the manifests/output/output.manifest of a bounding box job."
        )
    return from_entries(source, entries, reading)


def _box_jobs(record: dict[str, Any], image: str, reading: Reading) -> list[str]:
    """List the keys that hold the image's boxes. An adjustment or a rejection voids the jobs before it."""
    verdicts = [key for key in record if str(_metadata(record, key).get("type")).endswith("label-verification")]
    jobs = [key for key, value in record.items() if isinstance(value, dict) and "annotations" in value]
    if not jobs:
        reading.problems.add("images whose labelling failed or was never done, left out", image)
        return []
    steps = [key for key in record if key in jobs or key in verdicts]  # a chained job adds its keys at the end
    dates = {step: str(_metadata(record, step).get("creation-date")) for step in steps}
    if all(re.match(r"\d{4}-\d\d", date) for date in dates.values()):
        steps.sort(key=dates.__getitem__)
    jobs, voided, verdict = [], list[str](), ""
    for step in steps:
        if step not in verdicts:
            jobs.append(step)
        elif _REJECTS.search(verdict := str(_metadata(record, step).get("class-name", ""))):
            jobs, voided = [], jobs or voided
        elif _ACCEPTS.search(verdict):
            jobs = jobs or voided  # a second opinion
        else:
            reading.problems.add(
                "verification verdicts that say neither good nor bad, not heeded", f"{image}: {verdict!r}"
            )
    if not jobs:
        reading.problems.add("images whose boxes a verification job rejected, left out", f"{image}: {verdict!r}")
    adjustments = [index for index, job in enumerate(jobs) if "adjustment-status" in _metadata(record, job)]
    if adjustments and len(jobs) > 1:
        reading.problems.add("images whose boxes were adjusted, read from the last adjustment", image)
        jobs = jobs[adjustments[-1] :]
    if len(jobs) > 1:
        reading.problems.add("images that several jobs labelled, given the boxes of all", image)
    return jobs


def _metadata(record: dict[str, Any], job: str) -> dict[str, Any]:
    return record.get(f"{job}-metadata") or {}


def _objects(record: dict[str, Any], job: str) -> list[Instance]:
    """Read one job's boxes. Without a class-map, the classes are named by number."""
    names = {id_key(number): name for number, name in (_metadata(record, job).get("class-map") or {}).items()}
    objects = []
    for item in record[job]["annotations"] or []:
        number = id_key(item["class_id"])
        if names and number not in names:
            raise ValueError(f"class_id {item['class_id']} is not in its class-map")
        box = numbers_at(item, "left", "top", "width", "height")
        objects.append(Instance(class_name(names.get(number, number)), box))
    return objects
