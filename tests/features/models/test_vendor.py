import pytest

from keelson_mcp.features.models.vendor import parts_of


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "text", "text": "hi"}, "hi"),
        ({"type": "resource", "resource": {"uri": "a:b", "text": "hi"}}, "hi"),
        ({"type": "resource", "resource": {"uri": "a:b", "blob": "AA=="}}, '{"uri": "a:b"}'),
        ({"type": "audio", "data": "AA=="}, '{"type": "audio"}'),
        ({"type": "resource", "resource": "a:b"}, '{"type": "resource", "resource": "a:b"}'),
        ({"type": "text", "text": None}, '{"type": "text", "text": null}'),
        ({"type": "image", "data": "AA=="}, '{"type": "image"}'),
    ],
)
def test_whatever_a_server_calls_content_can_be_shown_to_a_model(part, text):
    assert list(parts_of({"content": [part]})) == [{"type": "text", "text": text}]
