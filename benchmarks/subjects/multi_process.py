import torch.distributed as dist
from torch.testing._internal import common_distributed

from benchmarks.subjects.programs import RANKS, perform, with_tests


@with_tests
class Test(common_distributed.MultiProcessTestCase):
    world_size = RANKS

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def perform(self):
        store = dist.FileStore(self.file_name, RANKS)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=RANKS)
        perform(self.rank)
        dist.destroy_process_group()
