"""One file for llama.cpp."""

from dataclasses import replace

from graft.commands.export.config import ExportConfig
from graft.commands.export.plan import Plan, facts, main_dtype, pins
from graft.core.errors import Problems
from graft.core.output import Output
from graft.core.storage import Json
from graft.export.gguf.decoder import read_decoder
from graft.export.gguf.destinations import write_gguf
from graft.export.gguf.encoding import Encoding, parse_encoding
from graft.export.gguf.file import GgufFile
from graft.export.gguf.tensors import gguf_tensors
from graft.export.gguf.vocabulary import vocabulary_keys
from graft.models.folder import Model
from graft.models.writing.destinations import is_one_file
from graft.weights.reader import digest


def plan(config: ExportConfig, model: Model) -> Plan:
    with Problems() as problems:
        with problems.checking():
            encoding = parse_encoding(config.dtype) if config.dtype else None
        decoder = read_decoder(model)
        with problems.checking():
            keys = decoder.keys() | vocabulary_keys(model, decoder.vocab_size)
        tensors = gguf_tensors(model, decoder)
    encoding = encoding or Encoding(main_dtype(model.weights.tensors.values()).replace("F64", "F32"))
    file = GgufFile(decoder.architecture, keys, tensors, encoding)
    source = digest(model.weights.fingerprint, encoding.name, repr(keys), repr(decoder))

    def write(output: Output) -> Json:
        stem = output.path.name.removesuffix(".gguf")
        named = replace(file, keys={"general.name": stem.encode(errors="replace").decode(), **keys})
        path = output.path if is_one_file(output) else output.path / f"{stem}-{encoding.name}.gguf"
        return write_gguf(output, path, named, source, facts(config, encoding.name), pins(model))

    return Plan(source, file.tensor_bytes, write)
