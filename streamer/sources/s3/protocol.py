"""S3's endpoint rules, queries and replies, as botocore's data describes them."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import botocore.auth
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.endpoint_provider import EndpointProvider
from botocore.loaders import Loader
from botocore.model import ServiceModel
from botocore.parsers import RestXMLParser
from botocore.serialize import create_serializer
from botocore.utils import is_s3_accelerate_url, percent_encode_sequence

from streamer.errors import SourceError, quote
from streamer.urls import without_secrets

from .settings import Settings

_DATA = "s3/2006-03-01"
_SIGNERS = {"sigv4": "s3v4", "sigv4a": "s3v4a", "sigv4-s3express": "v4-s3express"}
_PLAIN_BUCKET = re.compile(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Address(NamedTuple):
    """Where a bucket is, and how requests to it are signed."""

    url: str
    signer: str
    """A key of botocore's `AUTH_TYPE_MAPS`."""
    service: str
    region: str

    @property
    def needs_session(self) -> bool:
        return self.signer == _SIGNERS["sigv4-s3express"]


def find_address(settings: Settings, bucket: str, region: str) -> Address:
    """`bucket` is a name or an access point's ARN."""
    endpoint = _rules().resolve_endpoint(**_rule_parameters(settings, bucket, region))
    for scheme in endpoint.properties["authSchemes"]:
        if (signer := _SIGNERS.get(scheme["name"], "")) in botocore.auth.AUTH_TYPE_MAPS:
            scope = scheme.get("signingRegion") or ",".join(scheme["signingRegionSet"])
            return Address(endpoint.url.rstrip("/"), signer, scheme["signingName"], scope)
    raise SourceError(f"s3://{bucket} is signed with SigV4A; pip install 'botocore[crt]'")


def identity_of(settings: Settings, address: Address) -> str:
    """The bucket's part in model ids and cache keys. With the `auto` style, it has no region."""
    style = (settings.session.get_config_variable("s3") or {}).get("addressing_style")
    if style != "auto":
        return address.url
    return re.sub(r"(?<=\.s3)\.[a-z]{2}-[a-z]+-\d+(?=\.amazonaws\.com$)", "", address.url)


def _rule_parameters(settings: Settings, bucket: str, region: str) -> dict[str, object]:
    """The configuration under the rules' names for it."""
    session = settings.session
    configured = session.get_config_variable
    s3, url = configured("s3") or {}, None
    if not (ignore_urls := configured("ignore_configured_endpoint_urls")):
        profile = session.get_scoped_config()
        url = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    style, accelerate = s3.get("addressing_style"), s3.get("use_accelerate_endpoint", False)
    dual_stack = s3.get("use_dualstack_endpoint") or configured("use_dualstack_endpoint")
    # AWS answers at several addresses. Model ids and cache keys hold the one that is chosen here,
    # so the choices that depend on `plain` must not change.
    plain = _PLAIN_BUCKET.fullmatch(bucket) and not (s3 or ignore_urls)
    by_host = url and (is_s3_accelerate_url(url) or (".amazonaws.com" in url and not plain))
    by_path = style == "path" or (url and style != "virtual" and (style or not by_host))
    usual = "legacy" if configured("defaults_mode") == "legacy" else "regional"
    parameters = {
        "Bucket": bucket,
        "Region": region,
        "Endpoint": url,
        "ForcePathStyle": bool(by_path) and not accelerate and not bucket.startswith("arn:"),
        "Accelerate": accelerate,
        "UseFIPS": bool(configured("use_fips_endpoint") and not url),
        "UseDualStack": bool(dual_stack and not url),
        "UseGlobalEndpoint": not plain and s3.get("us_east_1_regional_endpoint", usual) == "legacy",
        "UseArnRegion": s3.get("use_arn_region", True),
        "DisableMultiRegionAccessPoints": s3.get("s3_disable_multiregion_access_points"),
        "DisableS3ExpressSessionAuth": configured("s3_disable_express_session_auth"),
    }
    return {name: value for name, value in parameters.items() if value is not None}


def query_for(operation: str, parameters: Mapping[str, str]) -> str:
    """The query string of an operation on a bucket."""
    serializer = create_serializer("rest-xml", include_validation=False)
    request = serializer.serialize_to_request(parameters, _model().operation_model(operation))
    parts = request["url_path"].partition("?")[2], percent_encode_sequence(request["query_string"])
    return "&".join(filter(None, parts))


def parse_result(operation: str, body: bytes) -> dict[str, Any]:
    """The fields of a successful reply. Empty if it is not S3's XML."""
    return _parse(200, body, _model().operation_model(operation).output_shape)


def parse_error(status: int, body: bytes) -> dict[str, Any]:
    """The fields of an `<Error>`, if the body is one."""
    return dict(_parse(status, body, None).get("Error", {}))


def describe(error: Mapping[str, Any], *secrets: str) -> str:
    """An error's code and message, made safe and short. A server may echo what it was sent."""
    code, message = word(error.get("Code")), error.get("Message")
    if code.isdigit():  # botocore made both up from the status.
        return ""
    if not (code and message and isinstance(message, str)):
        return code
    return f"{code}: {quote(without_secrets(message, *secrets), 300)}"


def word(text: object) -> str:
    """Text from a server, if it is one plain word, and so safe in a message or a host name."""
    return text if isinstance(text, str) and _WORD.fullmatch(text) else ""


def _parse(status: int, body: bytes, shape: object) -> dict[str, Any]:
    response = {"status_code": status, "headers": {}, "body": body}
    try:
        # Times stay text, since parsing them is most of the work in a listing.
        return dict(RestXMLParser(timestamp_parser=str).parse(response, shape))
    except Exception:  # The parser raises all sorts on other XML, such as a proxy's page.
        return {}


@cache
def _rules() -> Any:
    loader = Loader()
    rules = loader.load_data(f"{_DATA}/endpoint-rule-set-1")
    return EndpointProvider(rules, loader.load_data("partitions"))


@cache
def _model() -> Any:
    return ServiceModel(Loader().load_data(f"{_DATA}/service-2"), "s3")
