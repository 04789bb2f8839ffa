import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.transports.http.stateless import check_arguments

SCHEMA = {
    "properties": {
        "region": {"type": "string", "x-mcp-header": "Region"},
        "dry": {"type": "boolean", "x-mcp-header": "Dry"},
        "page": {"properties": {"size": {"type": "integer", "x-mcp-header": "Size"}}},
    }
}
PAGES = st.fixed_dictionaries({"size": st.integers()})
ARGUMENTS = st.fixed_dictionaries({}, optional={"region": st.text(), "dry": st.booleans(), "page": PAGES})


@settings(derandomize=True, deadline=None)
@given(ARGUMENTS, ARGUMENTS)
def test_the_sdks_headers_fit_their_own_arguments_and_no_others(arguments, others):
    sent = mcp_param_headers(x_mcp_header_map(SCHEMA), arguments)
    headers = {name.lower().encode(): value.encode() for name, value in sent.items()}
    check_arguments(headers, SCHEMA, arguments)
    if others != arguments:
        with pytest.raises(RpcError, match="Mcp-Param-"):
            check_arguments(headers, SCHEMA, others)


@pytest.mark.parametrize("header", [b"=?base64?YQ?=", b"=?base64?YR==?=", b"=?base64?Y!Q==?=", b"a\na"])
def test_a_malformed_or_repeated_header_matches_nothing(header):
    with pytest.raises(RpcError, match="Mcp-Param-Region"):
        check_arguments({b"mcp-param-region": header}, SCHEMA, {"region": "a"})
