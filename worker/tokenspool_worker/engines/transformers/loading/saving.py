"""Saving a quantised copy of a model, and sending it to the Hub."""

import shutil
import uuid
from pathlib import Path

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils._validators import validate_repo_id
from safetensors import SafetensorError
from transformers import AutoTokenizer

from tokenspool_shared.errors import StartError
from tokenspool_shared.settings.model import ModelSettings
from tokenspool_worker.checkpoints.hub_errors import check_token, status_of
from tokenspool_worker.checkpoints.sources import fetch_model
from tokenspool_worker.engines.encoders.layout import encoder_kind
from tokenspool_worker.engines.transformers.loading.causal import check_model, load_causal_lm
from tokenspool_worker.engines.transformers.loading.config import file_arguments
from tokenspool_worker.engines.transformers.loading.failures import explained
from tokenspool_worker.engines.transformers.loading.options import plan_load
from tokenspool_worker.engines.transformers.loading.packed import save_packed


def save_quantized(settings: ModelSettings, output: Path) -> None:
    """`output` appears whole or not at all, and nothing that exists is overwritten."""
    quantization = plan_load(settings).quantization
    if quantization is None:
        raise StartError("No quantisation was named. Give one, such as --quantize bitsandbytes:4.")
    output = output.expanduser().resolve()
    draft = output.parent / f".{output.name}.{uuid.uuid4().hex[:8]}"
    try:
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise StartError(f"{output} exists already. Name a new or empty folder.")
        draft.mkdir(parents=True)
        source = fetch_model(settings.model, settings, weights=False)
        if encoder_kind(source):
            raise StartError(f"Only models that generate text can be saved. Serve {source.name!r} with --quantize.")
        check_model(source, settings)
        with explained(source):
            tokenizer = AutoTokenizer.from_pretrained(source.folder, **file_arguments(source, settings))
        model = load_causal_lm(fetch_model(settings.model, settings), settings)
        if quantization.method == "bitsandbytes":
            model.save_pretrained(draft)
        else:
            save_packed(model, quantization, draft)
        tokenizer.save_pretrained(draft)
        for code in source.folder.glob("*.py") if settings.trust_remote_code else ():
            shutil.copyfile(code, draft / code.name)
        draft.replace(output)
    except (OSError, SafetensorError) as error:
        raise StartError(f"Cannot write {output}: {error}. Check the path and the disk.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_push(repo_id: str, settings: ModelSettings) -> None:
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError:
        raise StartError(f"--push-to-hub {repo_id!r} is no Hub id. Use the form `org/name`.") from None
    if settings.offline:
        raise StartError("--push-to-hub needs the network. Drop --offline.")
    check_token()
    if not get_token():
        raise StartError("--push-to-hub needs a token that may write. Set HF_TOKEN.")


def push_folder(folder: Path, repo_id: str, *, public: bool) -> str:
    """Upload the folder, and answer with the repository's address."""
    api = HfApi()
    try:
        address = api.create_repo(repo_id, private=not public, exist_ok=True)
        api.upload_folder(repo_id=address.repo_id, folder_path=folder, commit_message="Add the quantised model")
    except Exception as error:
        status = status_of(error)
        mend = f"Check that HF_TOKEN may write to {repo_id}" if status in (401, 403, 404) else "Check the network"
        cause = f"HTTP {status}" if status else type(error).__name__
        raise StartError(
            f"The model is saved in {folder}, but the upload failed ({cause}). "
            f"{mend}, then run: hf upload {repo_id} {folder}"
        ) from None
    return str(address)
