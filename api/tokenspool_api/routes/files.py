"""OpenAI's files: the input and the output of batches."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from tokenspool_api.batches.downloads import DOWNLOAD, download
from tokenspool_api.batches.uploads import receive_upload
from tokenspool_api.batches.views import File, Page, file_view
from tokenspool_api.callers import caller_of
from tokenspool_api.services import services_of
from tokenspool_shared.errors import Refusal
from tokenspool_shared.frozen import Frozen
from tokenspool_shared.store.batches.files import Content, FileRecord, FileStore, Upload

router = APIRouter(tags=["Batches"])

_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": ["batch"]},
        "expires_after[seconds]": {"type": "integer", "minimum": 1},
    },
}


class DeletedFile(Frozen):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


def _files(request: Request) -> FileStore:
    return FileStore(services_of(request).database)


def _not_found(file_id: str) -> Refusal:
    return Refusal("file_not_found", f"There is no file {file_id[:80]!r}. It may have expired.", status=404)


async def _read(request: Request, file_id: str) -> FileRecord:
    if record := await _files(request).read(file_id, caller_of(request).scope):
        return record
    raise _not_found(file_id)


@router.post(
    "/v1/files",
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload_file(request: Request) -> File:
    """Store a batch's input: one JSON object a line, each with a `custom_id` and a `body`."""
    services = services_of(request)
    settings = services.settings
    upload = Upload(services.database, settings.max_redis_fill)
    try:
        form = await receive_upload(request, upload, settings.max_file_bytes)
    except BaseException:
        services.housekeeping.errand("discard upload", upload.discard)
        raise
    owner = caller_of(request).owner
    return file_view(await upload.add(owner, form.filename, form.purpose, settings.batch_ttl, form.lifetime))


@router.get("/v1/files")
async def list_files(
    request: Request,
    purpose: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    after: Annotated[str | None, Query(description="The id of the last file of the page before.")] = None,
) -> Page[File]:
    records = _files(request).walk(caller_of(request).scope, after or None, oldest_first=order == "asc")
    return await Page[File].of((file_view(r) async for r in records if not purpose or r.purpose == purpose), limit)


@router.get("/v1/files/{file_id}")
async def get_file(request: Request, file_id: str) -> File:
    return file_view(await _read(request, file_id))


@router.get("/v1/files/{file_id}/content", response_class=Response, responses=DOWNLOAD)
async def download_file(request: Request, file_id: str) -> Response:
    record = await _read(request, file_id)
    return await download(_files(request), [Content(record.content, record.chunks)], record.bytes, record.filename)


@router.delete("/v1/files/{file_id}")
async def delete_file(request: Request, file_id: str) -> DeletedFile:
    """A batch that is reading the file still finishes, and the content is erased when it does."""
    if not await _files(request).delete(file_id, caller_of(request).scope):
        raise _not_found(file_id)
    return DeletedFile(id=file_id)
