"""Compute does not wait for the stream on which offloaded shards are uploaded and gathered."""

CASE = "test_cpu_offload.py"
FAILS_AT = (1, 2, 3, 4)
KINDS = ("race",)
CAUGHT_BY = ("order them: ",)
BACKENDS = ("nccl",)
OPTIONS = ("--rank-virtual-gpus=4",)


def apply(patch):
    import torch

    from shardwise.params.offload import Uploader

    class Deaf(torch.cuda.Stream):
        """A stream that waits for no other."""

        def wait_stream(self, stream):
            pass

    class Api:
        """`torch.cuda`, as the uploader alone sees it."""

        stream = staticmethod(torch.cuda.stream)

        def current_stream(self, device):
            real = torch.cuda.current_stream(device)
            names = ("stream_id", "device_index", "device_type")
            return Deaf(**{name: getattr(real, name) for name in names})

    set_up = Uploader.__init__

    def set_up_deaf(uploader, device):
        set_up(uploader, device)
        uploader._api = Api()

    patch.setattr(Uploader, "__init__", set_up_deaf)
