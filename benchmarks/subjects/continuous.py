from torch.testing._internal import common_distributed

from benchmarks.subjects.programs import RANKS, perform, with_tests


@with_tests
class Test(common_distributed.MultiProcContinuousTest):
    world_size = RANKS

    @classmethod
    def backend_str(cls):
        return "gloo"

    def perform(self):
        perform(self.rank)
