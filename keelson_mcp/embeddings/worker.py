"""The process that holds the model: `python -m … FOLDER`.

It prints `{"fingerprint", "dimensions"}`, then answers each line, a JSON list of texts, with `{"vectors"}`
in base64, until its input ends. On a failure it prints `{"error"}` and exits.
"""

import base64
import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import onnxruntime  # type: ignore[import-untyped]
from tokenizers import Tokenizer, Truncation

from keelson_mcp.embeddings.model_files import TOKENIZER, WEIGHTS, weights_in
from keelson_mcp.embeddings.replies import reply, reporting_errors

MAX_TOKENS = 256
MAX_THREADS = 4


class Encoder:
    def __init__(self, folder: Path) -> None:
        if not (weights := weights_in(folder)) or not (folder / TOKENIZER).is_file():
            raise ValueError(f"{folder} should hold {TOKENIZER} and one of {', '.join(WEIGHTS)}")
        self._files = (weights, folder / TOKENIZER)
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER)).compile()
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(weights), options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in self._files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def encode(self, text: str) -> bytes:
        """A unit vector of float32.

        Each text is run alone, since a quantized model scales a whole batch together, and a vector would
        then depend on the other texts. This also avoids padding.
        """
        tokens = self._tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS))
        ids = numpy.array([tokens.ids], numpy.int64)
        given = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": ids * 0}
        [[found]] = self._session.run([self._output], {name: given[name] for name in self._inputs})
        vector = found.mean(axis=0) if found.ndim == 2 else found
        # sqlite-vec packs signs by the byte.
        vector = numpy.pad(vector / numpy.linalg.norm(vector), (0, -len(vector) % 8))
        return bytes(vector.astype(numpy.float32).tobytes())


def serve(folder: Path) -> None:
    encoder = Encoder(folder)
    reply(fingerprint=encoder.fingerprint(), dimensions=len(encoder.encode("a trial")) // 4)
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as threads:
        for line in sys.stdin.buffer:
            texts = json.loads(line)
            vectors = (threads.map if len(texts) > 1 else map)(encoder.encode, texts)
            reply(vectors=[base64.b64encode(vector).decode() for vector in vectors])


if __name__ == "__main__":
    with reporting_errors():
        serve(Path(sys.argv[1]))
