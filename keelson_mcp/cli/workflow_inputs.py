"""Reads the `--input K=V` options of the commands that start or schedule a run."""

from keelson_mcp.contract.refusal import Refusal


def parse_inputs(pairs: list[str]) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not (key and equals):
            raise Refusal("bad_arguments", f"--input {key + equals + value!r} is not K=V.")
        if key in inputs:
            raise Refusal("bad_arguments", f"--input {key} is given twice.", "Write a list as JSON.")
        inputs[key] = value
    return inputs
