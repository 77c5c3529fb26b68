"""The Hub's failures, in words. The library's own messages are left out, since they may quote a token or signed URL."""

from huggingface_hub import errors, get_token

from tokenspool_shared.errors import StartError


def check_token() -> None:
    """An HTTP library that rejects a header quotes it, in its error and in its debug log."""
    if not all("!" <= character <= "~" for character in get_token() or ""):
        raise StartError("HF_TOKEN holds a space or another character that no token has. Copy it again.")


def status_of(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def explain(error: BaseException, repo_id: str) -> str:
    """The cause and the mend."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = status_of(error)
    token = "check that HF_TOKEN may read it" if get_token() else "set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"The model {repo_id!r} is gated. Accept its terms at https://huggingface.co/{repo_id} and {token}."
    if isinstance(error, errors.DisabledRepoError):
        return f"The Hub has disabled the model {repo_id!r}. Choose another."
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            f"The model {repo_id!r} is no folder or profile here, and the Hub does not know it. "
            f"Check the spelling; if it is private, {token}."
        )
    if status in (401, 403):
        return f"The Hub refused access to {repo_id!r} (HTTP {status}). Check the spelling, and {token}."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot store {repo_id!r} at {error.filename}: {error.strerror}. Choose another --models-dir."
    cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
    return f"Cannot fetch {repo_id!r} from the Hub ({cause}). Check the network and the disk, or name a local folder."
