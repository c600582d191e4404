from torch.testing._internal import common_distributed

from benchmarks.subjects.programs import RANKS, perform, with_tests


@with_tests
class Test(common_distributed.MultiThreadedTestCase):
    world_size = RANKS

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def perform(self):
        perform(self.rank)
