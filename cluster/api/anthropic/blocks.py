"""The blocks of an Anthropic message."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from cluster.api.fields import Fields, Json, Many, one_text, or_string
from cluster.api.images import NOT_DATA, ImageFields, image_from, images_of, text_of
from cluster.protocol.request import Image, Message


class TextBlock(Fields):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[Many[TextBlock], or_string(list[TextBlock], one_text)]


class ImageSource(Fields):
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = Field("", description="Only a `data:` URL.")


class ImageTransformations(Fields):
    oversized_image: Literal["downsize"] = "downsize"


class ImageBlock(ImageFields):
    type: Literal["image"]
    source: ImageSource
    transformations: ImageTransformations = ImageTransformations()

    def image(self) -> Image:
        source = self.source
        return Image(fault=NOT_DATA) if source.type == "file" else image_from(source.data or source.url)


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class TextSource(Fields):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str

    @property
    def text(self) -> str:
        return self.data


class ContentSource(Fields):
    type: Literal["content"]
    content: TextBlocks

    @property
    def text(self) -> str:
        return _lines(self.content)


class DocumentBlock(Fields):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return _enclosed("document", {"Title": self.title, "Context": self.context}, self.source.text)


class SearchResultBlock(Fields):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks

    @property
    def text(self) -> str:
        return _enclosed("search_result", {"Title": self.title, "Source": self.source}, _lines(self.content))


class ToolUseBlock(Fields):
    unsupported = {"toolset_name": ("",)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(Fields):
    """A client's search for tools has found this one."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


Readable = TextBlock | DocumentBlock | SearchResultBlock
ResultPart = Annotated[Readable | ImageBlock | ToolReference, Field(discriminator="type")]


class ToolResultBlock(Fields):
    unsupported = {"toolset_name": ("",)}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[ResultPart], or_string(list[ResultPart], one_text)] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Message:
        failed = self.is_error or self.status == "failed"
        prefix = "Error: " if failed else ""
        images = images_of(self.content, len(prefix))
        return Message("tool", prefix + text_of(self.content), call_id=self.tool_use_id, images=images)


Block = Annotated[
    Readable | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


def _lines(blocks: Iterable[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)


def _enclosed(tag: str, headers: dict[str, str], text: str) -> str:
    """Sets a text apart from the rest of its message, since chat templates have no place for one."""
    lines = [f"{name}: {value}" for name, value in headers.items() if value]
    return "\n".join([f"<{tag}>", *lines, text, f"</{tag}>"])
