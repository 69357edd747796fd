"""ModelExpress's own writer of deltas, with a folder in place of S3 and no service."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from tests.rigs.tensors import bits


class Writer:
    """`prepare_base` once, then `publish` each version. Version 0 is the base."""

    def __init__(self, root):
        from modelexpress_rl.train.methods.canonical_delta import CanonicalDeltaPublicationMethod

        self.root, self.version, self._base, self._full = Path(root), 0, {}, False
        self._method = CanonicalDeltaPublicationMethod(
            config=SimpleNamespace(initial_base_version_id="id-0", uri_prefix=str(root)),
            model_name="model",
            service=lambda: SimpleNamespace(GetWeightVersion=self._describe),
            rpc_timeout_seconds=1,
            process_group=None,
            read_seed_tensor=lambda name: bits(self._base[name]).numpy(),
            s3=SimpleNamespace(put=self._put),
        )

    def prepare_base(self, tensors):
        self._base = tensors
        self._method.prepare_base(hf_tensor_iter=_buckets(tensors))
        self._base = {}

    def publish(self, tensors, full=False):
        """Returns the version's folder."""
        self.version, self._full = self.version + 1, full
        version = SimpleNamespace(version_id=f"id-{self.version}")
        staged = self._method.stage(version=version, hf_tensor_iter=_buckets(tensors))
        self._method.publish(version=version, staged=staged)
        return self._folder

    @property
    def _folder(self):
        return self.root / f"weight_v{self.version:06}"

    def _describe(self, request, timeout):
        from modelexpress_rl import refit_pb2 as pb

        reply = pb.GetWeightVersionResponse()
        version = reply.version
        version.model_name = "model"
        version.object_storage.storage_type = pb.OBJECT_STORAGE_TYPE_S3
        version.object_storage.uri = str(self._folder / "model.safetensors.index.json")
        if self._full:
            version.payload_format = pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT
        else:
            version.payload_format = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA
            version.base_version_id = f"id-{self.version - 1}"
        return reply

    def _put(self, uri, data):
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
        Path(uri).write_bytes(data)


@contextmanager
def open_writer(root):
    """It needs a process group, so one of a single rank lasts as long as the writer."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Writer(root)
    finally:
        dist.destroy_process_group()


def _buckets(tensors):
    return ([pair] for pair in tensors.items())
