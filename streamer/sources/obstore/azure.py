"""Azure Blob Storage's variables and URLs, and its credentials from azure-identity."""

import os
import re
from functools import cache
from typing import Any

from streamer.errors import OptionError, SourceError, quote
from streamer.runtime.job import Job
from streamer.sources.variables import first_set, is_on

from .setup import Cloud, Setup, Token

_SCOPE = "https://storage.azure.com/.default"
# Only Azure's own hosts, since whoever writes the URL would otherwise be sent the credentials.
_HOST = re.compile(
    r"([a-z0-9]+)\.(?:dfs|blob)\.(core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net))"
)
_AI_SERVICE = re.compile(r"\.(openai|cognitiveservices|ai)\.azure\.com\b")
_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
}
# obstore's variables for the secrets of one account.
_SECRETS = tuple(
    f"AZURE_STORAGE_{name}"
    for name in ("ACCOUNT_KEY", "ACCESS_KEY", "MASTER_KEY", "SAS_KEY", "SAS_TOKEN")
)
# Its variables that choose an identity. With one of these set, obstore gets the token.
_IDENTITY = re.compile(
    r"AZURE_(STORAGE_(TOKEN|CLIENT_\w+)|CLIENT_SECRET|FEDERATED_TOKEN_FILE|CREDENTIAL_TYPE"
    r"|USE_AZURE_CLI|MSI_\w+|IDENTITY_ENDPOINT|OBJECT_ID|FABRIC_\w+)"
)


def set_up(_job: Job, authority: str) -> Setup:
    """`authority` is a container, or `container@account.dfs.core.windows.net`."""
    container, _, host = authority.partition("@")
    options = _configured()
    has_secret = bool({"account_key", "sas_key"} & options.keys() or first_set(*_SECRETS))
    if host:
        named = _named_by(host)
        if options.get("account_name", named["account_name"]) == named["account_name"]:
            options = named | options
        elif has_secret and not is_on("AZURE_SKIP_SIGNATURE"):
            return Setup(container, named, _token_for_another(host))
        else:
            options = named
    emulated = options.get("use_emulator") or is_on("AZURE_STORAGE_USE_EMULATOR")
    chosen = any(_IDENTITY.fullmatch(name) and value for name, value in os.environ.items())
    if has_secret or emulated or chosen or is_on("AZURE_SKIP_SIGNATURE"):
        return Setup(container, options)
    # The Azure CLI's variable comes last, and is only for the CLI's account.
    cli_account = first_set("AZURE_STORAGE_ACCOUNT") or options.get("account_name")
    if (key := first_set("AZURE_STORAGE_KEY")) and cli_account == options.get("account_name"):
        return Setup(container, options | {"account_key": key})
    return Setup(container, options, _default_token())


def _configured() -> dict[str, Any]:
    """The account and its endpoint, and what else a connection string holds."""
    options = _parse_connection_string(os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
    account = (
        options.get("account_name")
        or first_set("AZURE_STORAGE_ACCOUNT_NAME")
        or _account_at(options.get("endpoint", ""))
        or first_set("AZURE_STORAGE_ACCOUNT")
    )
    endpoint = options.get("endpoint") or first_set("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    if endpoint and _AI_SERVICE.search(endpoint):  # Azure OpenAI's users set AZURE_ENDPOINT too.
        endpoint = account and f"https://{account}.blob.core.windows.net"
    found = {"account_name": account, "endpoint": endpoint and endpoint.rstrip("/")}
    return options | {name: value for name, value in found.items() if value}


def _parse_connection_string(text: str) -> dict[str, Any]:
    pairs = (field.strip().partition("=") for field in text.split(";"))
    fields = {name.lower(): value for name, _, value in pairs}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True}
    if "accountname" in fields and "endpointsuffix" in fields:
        host = f"{fields['accountname']}.blob.{fields['endpointsuffix']}"
        fields.setdefault("blobendpoint", f"https://{host}")
    return {option: fields[name] for name, option in _FIELDS.items() if name in fields}


def _account_at(endpoint: str) -> str:
    """An emulator's URL has the account as its path, and Azure's at the start of its host."""
    host, _, path = endpoint.partition("://")[2].partition("/")
    return path.strip("/") or host.partition(".")[0]


def _named_by(host: str) -> dict[str, Any]:
    if not (match := _HOST.fullmatch(host.lower())):
        raise OptionError(
            f"{quote(host)} is not the host of a storage account; write "
            "abfss://container@account.dfs.core.windows.net/path, or use az://container/path "
            "with AZURE_STORAGE_ENDPOINT"
        )
    return {"account_name": match[1], "endpoint": f"https://{match[1]}.blob.{match[2]}"}


def _token_for_another(host: str) -> Token:
    if token := _default_token():
        return token
    raise SourceError(
        f"the Azure key or signature that is set is for another account than {host}; set that "
        "account's, or pip install 'tensor-streamer[azure]' to use an identity"
    )


def _default_token() -> Token | None:
    """`None` without azure-identity. obstore then asks for a managed identity."""
    try:
        from azure.core.exceptions import ServiceRequestError, ServiceResponseError
        from azure.identity import DefaultAzureCredential
    except ImportError:
        return None
    find = cache(DefaultAzureCredential)

    def fetch() -> tuple[str, float]:
        granted = find().get_token(_SCOPE)
        return granted.token, granted.expires_on

    return Token(fetch, lambda error: isinstance(error, ServiceRequestError | ServiceResponseError))


AZURE = Cloud(
    store="AzureStore",
    extra="azure",
    variables="AZURE_",
    advice="AZURE_STORAGE_ACCOUNT_NAME and its key, or AZURE_SKIP_SIGNATURE=true for a public one",
    set_up=set_up,
)
