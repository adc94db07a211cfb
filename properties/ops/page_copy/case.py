"""A case of the page copy. The pages are those of a step of attention."""

from collections.abc import Iterator

from kvgate.properties.ops.attention.case import Case


class PageCopyCase(Case):
    PROPERTIES = {"page_copy": "pages are copied exactly, and nothing else changes"}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.cached or not self.paged:
            yield "property is page_copy, but this step has nothing to write"
