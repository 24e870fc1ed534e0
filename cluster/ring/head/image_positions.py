"""Where a job's images lie among its tokens. It is integer bookkeeping, like the scheduler."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from cluster.protocol.errors import InvalidRequest
from cluster.protocol.images import JobImage
from cluster.protocol.job import Job


def check_images(job: Job) -> None:
    """Refuses images that don't fit their job, which a peer may have sent."""
    digests = {file.digest for file in job.image_files}
    positions = [position for image in job.images for position in image.positions]
    bounded = [*positions, len(job.tokens) - job.answered]
    if any(a >= b for a, b in itertools.pairwise(bounded)):
        raise InvalidRequest("the job's images are out of order, or outside its prompt")
    for image in job.images:
        rows = len(image.positions)
        if image.digest not in digests or not rows or not image.tiles or rows % image.tiles:
            raise InvalidRequest(
                "one of the job's images has no file, or no whole number of rows in each tile"
            )


def rows_between(images: Sequence[JobImage], start: int, end: int) -> Iterator[tuple[JobImage, range]]:
    """Yields each image that has rows between the two positions, with the indices of those among its own."""
    for image in images:
        rows = range(bisect_left(image.positions, start), bisect_left(image.positions, end))
        if rows:
            yield image, rows


def page_salt(images: Sequence[JobImage], start: int, end: int) -> bytes:
    """Returns what tells the images between the two positions from any others, and from text with the same ids."""
    found = rows_between(images, start, end)
    return b"".join(
        repr((image.digest, image.positions[rows.start : rows.stop])).encode() for image, rows in found
    )


def bidirectional_at(images: Sequence[JobImage], position: int) -> int:
    """Returns `Span.bidirectional` for a span that starts at the position."""
    found = rows_between(images, position, position + 1)
    return next((image.bidirectional for image, _ in found), 0)


def whole_rows(images: Sequence[JobImage], position: int) -> int:
    """Returns the rows from the position on that must be one span, since they see each other. Usually it is 0."""
    found = rows_between(images, position, position + 1)
    return next((len(image.positions) - rows.start for image, rows in found if image.bidirectional), 0)


def rows_before_whole(images: Sequence[JobImage], position: int, rows: int) -> int:
    """Cuts a chunk of so many rows short of the first image in it that needs a span of its own."""
    found = rows_between(images, position, position + rows)
    return next((image.positions[0] - position for image, _ in found if image.bidirectional), rows)


def rope_places(images: Sequence[JobImage], start: int, end: int) -> tuple[int, ...]:
    """Returns `Span.places` for the rows between the two positions.

    All of an image's rows have the position of its first, and the text after it goes on from its longer side.
    """
    if not images or not images[0].columns or end <= images[0].positions[0]:
        return ()
    places: list[int] = []
    skipped = 0  # positions that the earlier images have saved
    at = start
    for image in images:
        first = image.positions[0]
        rows = len(image.positions)
        for position in range(at, min(end, first)):
            places += (position - skipped, 0, 0)
        for position in range(max(at, first), min(end, first + rows)):
            places += (first - skipped, *divmod(position - first, image.columns))
        at = max(at, first + rows)
        skipped += rows - max(image.columns, rows // image.columns)
    for position in range(at, end):
        places += (position - skipped, 0, 0)
    return tuple(places)
