"""What a LoRA run has beside its training state: the frozen base, the adapter's first values, and its two outputs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import note, progress
from graft.core.storage import read_json
from graft.models.adapted import ADAPTER_CONFIG, ADAPTER_FILES
from graft.models.adapter import Adapted
from graft.models.adapter_settings import AdapterSettings
from graft.models.decoder import StoredDecoder
from graft.models.lora_checkpoint import BASE_RECORD, base_record, read_base_record
from graft.models.lora_table import NEW_ROWS, A, LoraTable
from graft.models.params import EMBEDDING, HEAD, Param, parameter_count
from graft.models.stored_layout import ParamTensor, StoredTensor
from graft.models.writing.cards import adapter_card_files
from graft.models.writing.copying import copy_tensors
from graft.models.writing.side_files import Files, json_file
from graft.trainer.devices import is_first_host, wait_for_all_hosts
from graft.trainer.model import Params
from graft.trainer.model.lora import with_adapter
from graft.trainer.model_io import CarriedFiles, Gatherer, load_params, move_finished_aside
from graft.trainer.orbax_arrays import checksums
from graft.trainer.sharding import abstract_params
from graft.weights.reader import Checkpoint
from graft.weights.writer import Writer

_PARTS = ("r", "lora_alpha", "target_modules", "modules_to_save", "trainable_token_indices")  # of adapter_config.json
_TINY = 2.0**-100  # devices differ in what they make of subnormal numbers


class LoraRun:
    """Every host calls each method."""

    def __init__(self, table: LoraTable, decoder: StoredDecoder, mesh: Mesh, precision: str, out: UPath) -> None:
        """Loads the base. Its matrices are held in the type that the run computes in."""
        self.table, self.decoder, self.mesh = table, decoder, mesh
        self.plan, self.tensor_names = table.plan(decoder), table.tensor_names(decoder)
        self.frozen = load_params(decoder, mesh, abstract_params(table.frozen, mesh, precision))
        self._checksums = {name: int(total) for name, total in _rounded_checksums(self.frozen).items()}
        self.checkpoint_files: Files = {
            ADAPTER_CONFIG: json_file(self.plan.settings),
            BASE_RECORD: json_file(base_record(decoder.model, out, self._checksums)),
        }
        size = sum(param.size for param in table.params.values())
        note(f"The adapter has {size:,} parameters, {size / parameter_count(table.arch):.1%} as many as the model.")

    def initial_params(self, seed: int) -> Params:
        """Returns an adapter that changes nothing yet. It is the same on any mesh."""
        abstract = abstract_params(self.table.params, self.mesh)
        whole = {name: abstract.pop(name) for name in self.table.whole}
        params = load_params(self.decoder, self.mesh, whole) if whole else {}
        for name, like in abstract.items():
            values = self._initial_values(self.table.params[name], seed)
            params[name] = jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)
        return params

    def model_params(self, adapter: Params) -> Params:
        """Returns the parameters that the decoder runs on."""
        return with_adapter(self.table, self.frozen | adapter)

    def check_checkpoint(self, folder: UPath) -> None:
        """Refuses a checkpoint that holds another kind of adapter, or whose base had other weights."""
        settings = read_json(folder / ADAPTER_CONFIG)
        if any(settings.get(key) != self.plan.settings.get(key) for key in _PARTS):
            cause = f"The adapter in {folder} has other parts than `lora` and `stages` now ask for."
            raise InputError(cause, "Undo that change, or train a new adapter in another output folder.")
        saved = read_base_record(folder)["checksums"]
        if changed := sorted(name for name, total in self._checksums.items() if saved.get(name) != total):
            cause = f"{self.decoder.model.name} is not the base that {folder} was trained on: {changed[0]} differs."
            raise InputError(cause, "Put the original model back to resume, or choose another output folder.")

    def write_adapter(self, adapter: Params, out: UPath, carried: CarriedFiles) -> None:
        """Writes the PEFT adapter, in float32."""
        writer, gatherer = None, Gatherer(adapter, self.mesh)
        if is_first_host():
            move_finished_aside(out, ADAPTER_CONFIG)
            writer = self.plan.start(out)
        with progress("adapter", len(adapter), "arrays") as bar:
            for name in sorted(adapter):
                self._write_param(name, gatherer, writer)
                bar.advance()
        if writer:
            self.plan.finish(out, writer, carried.side_files | adapter_card_files(carried.card))
        wait_for_all_hosts()

    def write_merged(self, adapter: UPath, writer: Writer, dtypes: dict[str, str]) -> None:
        """Writes this host's share of the decoder: the base's stored values, plus the adapter in that folder."""
        base, settings = self.decoder.model, AdapterSettings(self.plan.settings, str(adapter))
        merged = Adapted(base.weights, base.config, Checkpoint([adapter / ADAPTER_FILES[0]]), settings)
        for name in merged.computed & dtypes.keys():  # so that each sum is rounded only once
            merged.tensors[name] = replace(merged.tensors[name], dtype=dtypes[name])
        share = list(dtypes)[jax.process_index() :: jax.process_count()]
        with progress("export", sum(merged.tensors[name].nbytes for name in share), "bytes") as bar:
            for name in share:
                copy_tensors(merged, [name], writer)
                bar.advance(merged.tensors[name].nbytes)

    def _initial_values(self, param: Param, seed: int) -> np.ndarray:
        """As in peft, A is uniform within 1 / sqrt(inputs), B is zero, and new tokens start from their embeddings."""
        if param.name.endswith(A):
            random, bound = np.random.default_rng([seed, *param.name.encode()]), param.shape[-1] ** -0.5
            return random.uniform(-bound, bound, param.shape).astype(np.float32)
        if param.name.endswith(NEW_ROWS):
            stored, ids = self.decoder.layout.tensor_name(self.table.changed_by(param.name).name), self.table.new_ids
            return self.decoder.weights.read(stored, slice(ids.start, ids.stop)).astype(np.float32)
        return np.zeros(param.shape, np.float32)

    def _write_param(self, name: str, gatherer: Gatherer, writer: Writer | None) -> None:
        param = self.table.params[name]
        places = self.tensor_names[name].unstack(param.shape)
        if name == EMBEDDING and self.table.saves_tied_head:
            places[self.plan.saved_key(self.decoder.layout.tensor_name(HEAD))] = ()
        for start, [values] in gatherer.pieces(StoredTensor(param.shape, ((ParamTensor(param), None),))):
            for key, index in places.items():
                if writer:
                    writer.write(key, start, values[index])


@jax.jit
def _rounded_checksums(params: Params) -> Params:
    """Returns the checksums of the values in bfloat16. A run may resume on a device that has another `precision`."""

    def rounded(array: jax.Array) -> jax.Array:
        array = jax.lax.reduce_precision(array.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
        return jnp.where(jnp.abs(array) < _TINY, 0, array)

    return checksums(jax.tree.map(rounded, params))
