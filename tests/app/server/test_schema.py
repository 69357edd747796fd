"""Requests generated from the OpenAPI schema get no 500, and replies that fit it."""

import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance


def test_no_request_is_a_server_error(start, checkpoint, tmp_path):
    # Generated sources can then reach nothing but this folder.
    daemon, client = start("--allow", tmp_path, cwd=tmp_path)
    schema = schemathesis.openapi.from_url(f"{daemon.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 10
    checks = [not_a_server_error, response_schema_conformance, status_code_conformance]
    client.load(checkpoint, name="m")
    for operation in operations:
        takes_input = operation.method == "post" or "{" in operation.path
        modes = list(GenerationMode) if operation.method == "post" else [GenerationMode.POSITIVE]
        cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])
        examples = (120 if operation.method == "post" else 15) if takes_input else 1

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(cases, st.booleans())
        def check(case, real):
            # Or the other fields would never get past a source that does not exist.
            if real and isinstance(case.body, dict):
                case.body["source"] = str(checkpoint)
            case.call_and_validate(checks=checks)

        check()
    assert '"level": "error"' not in daemon.log.read_text()
