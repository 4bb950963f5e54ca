import random

import pytest
import torch
from kda_checks import STATE_ERROR, STEP_ERROR, assert_close, assert_same_pools, cloned
from kernel_checks import captured, ints

from profile_run.kernels.kda import Projected, commit_drafts, fused_step, make_batch
from profile_run.kernels.kda.reference import mixer_reference
from profile_run.profiler.workloads.k3_inputs import random_mixer, random_pools, random_projected


class Twin:
    """Pools for the kernel, and pools that plain sequential decode advances by the tokens that were kept."""

    def __init__(self, device, slots, max_drafts, lower_bound=-5.0, heads=2, dim=128):
        self.sizes = heads, dim, device
        self.mixer = random_mixer(heads, dim, lower_bound, device)
        self.pools = random_pools(max(slots) + 2, heads, dim, device, max_drafts)
        self.expected = cloned(self.pools)
        self.requests = make_batch([], slots, [True] * len(slots), device).generating

    def step(self, accepted, rows, projected=None, run=None):
        projected = projected or random_projected(len(accepted) * rows, *self.sizes)
        out = run() if run else fused_step(projected, *self.mixer, self.pools, self.requests)
        assert_close(out, self.decode(projected, [rows] * len(accepted), cloned(self.expected)), STEP_ERROR)
        self.decode(projected, [1] * len(accepted), first_only := cloned(self.expected))
        assert_same_pools(self.pools, first_only, STATE_ERROR)
        self.decode(projected, [count + 1 for count in accepted], self.expected)
        if rows > 1:
            self.pools.accept(self.requests.slots, ints(accepted, out.device))

    def decode(self, projected, counts, pools):
        rows = len(projected.q) // len(counts)
        kept = [request * rows + token for request, count in enumerate(counts) for token in range(count)]
        projected = Projected(*(tensor[kept] for tensor in projected))
        return mixer_reference(projected, *self.mixer, pools, self.requests, torch.tensor([0, *counts]).cumsum(0))

    def commit(self):
        commit_drafts(self.pools, self.requests.slots)
        assert_same_pools(self.pools, self.expected, STATE_ERROR)


@pytest.mark.parametrize(("lower_bound", "dim"), [(-5.0, 128), (None, 128), (None, 64)])
def test_decode(device, lower_bound, dim):
    twin = Twin(device, [2, 0], 0, lower_bound, dim=dim)
    for _ in range(2):
        twin.step([0, 0], rows=1)


def test_two_rounds_of_verify_equal_sequential_decode(device):
    twin = Twin(device, [3, 0, 1, 5], max_drafts=2)
    twin.step([0, 1, 2, 0], rows=3)
    twin.step([2, 0, 2, 1], rows=3)
    twin.commit()
    twin.commit()  # finds nothing left to apply


@pytest.mark.parametrize("seed", range(3))
def test_property_any_mix_of_decode_verify_and_commit(device, seed):
    rng = random.Random(seed)
    twin = Twin(device, [1, 0], max_drafts=4, heads=1)
    for rows in rng.choices([1, 2, 5], k=4):
        twin.step([rng.randrange(rows) for _ in range(2)], rows)
        if rng.random() < 0.3:
            twin.commit()


def test_padding_and_a_new_request_in_a_used_slot(device):
    twin = Twin(device, [2, 0], max_drafts=2)
    twin.step([2, 2], rows=3)
    twin.commit()
    twin.step([2, 2], rows=3)
    for tensor in (twin.pools.conv, twin.pools.recurrent, twin.pools.drafts.inputs, twin.pools.drafts.updates):
        tensor[[0, 2]] = torch.nan
    twin.requests = make_batch([], [2, -1, 0], [False, True, False], device).generating
    twin.step([1, 2, 0], rows=3)
    assert twin.pools.drafts.accepted.tolist() == [0, 0, 1, 0]
    twin.commit()


@pytest.mark.parametrize(("tokens", "max_drafts"), [(5, 2), (8, 2), (4, 0), (0, 0)])
def test_ragged_or_too_many_rows(device, tokens, max_drafts):
    twin = Twin(device, [0, 1], max_drafts)
    with pytest.raises(ValueError, match=f"from 1 to {1 + max_drafts} .* each of 2 requests, got {tokens} rows"):
        fused_step(random_projected(tokens, 2, 128, device), *twin.mixer, twin.pools, twin.requests)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rows"), [(96, 1), (12, 3)])
def test_real_shapes_in_a_graph(device, heads, rows):
    twin = Twin(device, random.Random(0).sample(range(48), 48), rows - 1, heads=heads)
    projected = random_projected(48 * rows, heads, 128, device)
    graph, out = captured(lambda: fused_step(projected, *twin.mixer, twin.pools, twin.requests))
    twin.expected = cloned(twin.pools)
    for turn in range(2):
        projected.k.normal_()
        twin.step([(request + turn) % rows for request in range(48)], rows, projected, lambda: (graph.replay(), out)[1])


@pytest.mark.gpu
def test_slot_offsets_past_two_to_the_31(device):
    twin = Twin(device, [0], max_drafts=2)
    far = torch.empty(2**16 + 1, 2, 128, 128, device=device)[:: 2**16].copy_(twin.pools.recurrent)
    twin.pools = twin.pools._replace(recurrent=far)
    twin.requests.slots.fill_(1)
    twin.step([1], rows=3)
    twin.commit()
