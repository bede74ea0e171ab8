"""The parts of a message's content, in any protocol's spelling, and the text that they become."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec import UNSET, Struct, UnsetType

from strata.api.attachments import NotTextError, base64_in, in_one_spelling, is_data_url, text_in
from strata.api.limits import MAX_IMAGES
from strata.api.omissions import Omissions
from strata.api.table import COMMON
from strata.errors import InvalidRequestError
from strata.images.ids import MARK, digest_of, mark_of
from strata.request import OmissionKind

_IMAGES = ("image", "image_url", "input_image")
_FILES = ("document", "file", "input_file", "container_upload")
_RECORDINGS = ("input_audio", "audio", "input_video", "video")
# How OpenAI's ciphertext starts. For any other server, Codex puts plain text in its place.
_CIPHERTEXT = "gAAAAA"
# llama-server puts nothing between an image and the text beside it.
_SPACED_MARK = re.compile(f"(?:\n\n)?({MARK.pattern})(?:\n\n)?")


class Source(Struct, gc=False, omit_defaults=True):
    type: str = ""
    media_type: str | None = None
    data: str | None = None
    url: Any = None
    content: "Content" = None


class File(Struct, gc=False, omit_defaults=True):
    filename: str | None = None
    file_data: str | None = None


class Part(Struct, kw_only=True, gc=False, omit_defaults=True):
    """The fields of every kind of part, since a tagged union would refuse one without a type."""

    types: ClassVar[frozenset[str]] = COMMON.types("content")

    type: str = "text"
    text: str | UnsetType | None = UNSET
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: Any = None
    file: File | None = None
    filename: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    # Only to be named as dropped.
    detail: Any = None
    transformations: Any = None
    citations: Any = None

    def __post_init__(self) -> None:
        # The body is then read again, by way of `unknown_types.py`.
        if self.type not in self.types:
            raise ValueError(f"a part of the type {self.type!r:.60} cannot stand here")

    @property
    def file_name(self) -> str | None:
        return self.title or (self.file or self).filename

    @property
    def name_or_type(self) -> str:
        return self.file_name or self.type

    @property
    def data(self) -> str | None:
        """Its image or file, in base64 or as a data URL."""
        if data := self.file.file_data if self.file else self.file_data:
            return data
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        if isinstance(source := self.source, Source):
            if source.data and not is_data_url(source.data):
                return f"data:{source.media_type or ''};base64,{source.data}"
            url = source.data or source.url
        url = url or self.file_url
        return url if isinstance(url, str) and (is_data_url(url) or base64_in(url)) else None


Content = str | list[Part | str] | None


class PartReader:
    """For one request. An image becomes a mark in the text, and is kept under its digest."""

    def __init__(self, omissions: Omissions, sees_images: bool) -> None:
        self._omissions = omissions
        self.sees_images = sees_images
        self.images: dict[str, str] = {}
        self.image_count = 0

    def text(self, content: str | Iterable[Part | str] | None) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        text = "\n\n".join(filter(None, (self._text(part, may_be_image=True) for part in content)))
        return _SPACED_MARK.sub(r"\1", text) if self.images else text

    def assistant_text(self, content: str | Iterable[Part | str] | None) -> str:
        """A reply's parts are pieces of one text."""
        if content is None or isinstance(content, str):
            return content or ""
        return "".join([self._text(part, may_be_image=False) for part in content])

    def note(self, kind: OmissionKind, name: str, why: str | None = None) -> str:
        """What stands in for something that the model cannot take."""
        why = why or f"this model reads text {'and images ' if self.sees_images else ''}only"
        self._omissions.add(kind, name, why)
        return f"[{kind} omitted: {why}]"

    def _text(self, part: Part | str, *, may_be_image: bool) -> str:
        if isinstance(part, str):
            return part
        if part.type in _IMAGES or part.type in _FILES or part.type.startswith(_RECORDINGS):
            # Clients with one struct for all parts send an empty text beside an attachment.
            return "\n\n".join(filter(None, (part.text or "", self._attached(part, may_be_image))))
        if isinstance(part.text, str):
            return part.text
        if (part.encrypted_content or "").startswith(_CIPHERTEXT):
            return self.note("text", part.type, "another server encrypted it")
        text = part.refusal or part.encrypted_content
        if text or part.text is None or part.type in ("refusal", "encrypted_content"):
            return text or ""
        fault = "has no text" if part.type.endswith("text") else "cannot stand in this message"
        raise InvalidRequestError(f"a part of the type {part.type!r} {fault}")

    def _attached(self, part: Part, may_be_image: bool) -> str:
        if part.type.startswith(_RECORDINGS):
            return self.note("audio" if "audio" in part.type else "video", part.name_or_type)
        self._omissions.add_fields("content", part)
        if isinstance(part.image_url, dict):
            self._omissions.add_field("image_url.detail", part.image_url.get("detail"))
        if part.type in _IMAGES:
            return self._image(part, may_be_image)
        return titled("file", part.file_name, part.context, self._file(part, may_be_image))

    def _file(self, part: Part, may_be_image: bool) -> str:
        match part.source:
            case Source(type="text", data=text):
                return text or ""
            case Source(type="content", content=content):
                return self.text(content) if may_be_image else self.assistant_text(content)
        if (data := part.data) is None:
            return self.note(
                "file", part.name_or_type, "it is only named, and its data is not in the request"
            )
        try:
            return text_in(data)
        except NotTextError as error:
            if data.startswith("data:image/") or (base64_in(data) and not is_data_url(data)):
                return self._image(part, may_be_image)
            return self.note("file", part.name_or_type, str(error))

    def _image(self, part: Part, may_be_image: bool) -> str:
        if not self.sees_images:
            return self.note("image", part.name_or_type)
        if not (data := may_be_image and base64_in(part.data or "")):
            why = "it must be base64, in a user message or a tool result"
            return self.note("image", part.name_or_type, why)
        self.image_count += 1
        if self.image_count > MAX_IMAGES:
            raise InvalidRequestError(f"there are more images than the limit of {MAX_IMAGES}")
        data = in_one_spelling(data)
        digest = digest_of(data)
        self.images[digest] = data
        return mark_of(digest)


def titled(kind: str, name: str | None, *texts: str | None) -> str:
    return "\n".join(filter(None, (name and f"[{kind}: {name}]", *texts)))
