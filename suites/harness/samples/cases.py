"""Classes for `python -m unittest`."""

import os
import unittest

import torch.distributed as dist

import rankwise


class Sizes(rankwise.RankTestCase):
    ranks = (1, 3)

    @classmethod
    def setUpClass(cls):
        cls.size = dist.get_world_size()

    def setUp(self):
        self.own = dist.get_rank()

    def tearDown(self):
        dist.barrier()
        with open("torn-down", "a") as file:
            print(self.id(), self.world_size, file=file)

    def test_passes(self):
        self.assertEqual((self.rank, self.world_size), (self.own, self.size))

    def test_fails_at_three(self):
        self.assertLess(self.rank, 2)
        dist.all_gather_object([None] * self.world_size, self.rank)

    @unittest.expectedFailure
    def test_unexpected_success_at_one(self):
        self.assertEqual(self.rank, 0)


class Ported(rankwise.RankTestCase):
    backend = "threads"

    @property
    def world_size(self):
        return 3

    def test_size(self):
        self.assertEqual((self.world_size, dist.get_world_size()), (3, 3))

    def test_skips(self):
        if self.rank == 1:
            self.skipTest("on rank 1")
        dist.barrier()

    @unittest.skip("by decorator")
    def test_never_starts(self):
        self.fail()

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)

    @unittest.expectedFailure
    def test_a_crash_is_never_expected(self):
        os._exit(0)

    def test_generator(self):
        yield
